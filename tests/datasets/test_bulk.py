import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.cli.command import run
from tests.datasets.data_sets import TWO_WORKERS, encode, row
from tests.support import folder, load
from tokenlane import InvalidInput, Renderer
from tokenlane.datasets import inputs, job

CHAT = [{"role": "user", "content": "Hi <|im_end|>"}]
TEXTS = [f" {i} owl 🦉 \u2028 lamp " * (i % 7 + 1) for i in range(300)]


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(inputs, "BATCH_CHARS", 200)


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_order_is_kept(kind, tmp_path):
    texts = ["lamp " * 50_000, *TEXTS]
    rows = encode(
        tmp_path / "in.txt", "\n".join(texts), *TWO_WORKERS, "--tokenizer-pool-type", kind
    )
    assert rows == list(map(row, load("smollm2").encode_batch(texts)))


@pytest.mark.parametrize("name", ["in.jsonl", "no-suffix"])
def test_each_shape_of_record(name, tmp_path):
    records = [{"text": "a", "id": 7}, {"prompt": "a"}, "a", {"messages": CHAT, "id": "é"}, CHAT]
    text, chat = load("smollm2").encode("a"), Renderer(load("smollm2")).render(CHAT).ids
    rows = encode(tmp_path / name, "\n".join(map(json.dumps, records)))
    assert rows == [row(text, id=7), row(text), row(text), row(chat, id="é"), row(chat)]
    assert encode(tmp_path / name, '{"text": "b", "body": "a"}', "--field", "body") == [row(text)]


@pytest.mark.parametrize("lines", [TEXTS, [json.dumps({"text": text}) for text in TEXTS]])
def test_a_bom_crlf_and_blank_lines_change_nothing(lines, tmp_path):
    untidy = "\ufeff" + "\r\n" * 300 + "\r\n \t\r\n".join(lines) + "\r\n\r\n"
    assert encode(tmp_path / "in", untidy) == encode(tmp_path / "in", "\n".join(lines))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": ', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'"caf\xe9"', "not UTF-8"),
        (rb'"cut \ud83e"', "half of a surrogate pair"),
        (rb'{"text": "a", "id": "\ud83e"}', "half of a surrogate pair"),
        (b'{"body": "a"}', "no value for 'text'.*'body'"),
        (b'{"text": "a", "messages": []}', "'text' and 'messages'"),
        (b'{"text": 3}', "not 3"),
        (b'{"text": null}', "Its 'text' is null"),
        (b'{"chosen": "a", "rejected": "b"}', "--labels"),
        (b'{"conversations": [{"from": "gpt"}]}', 'has no "value"'),
        (b'{"messages": [], "tools": "[{"}', '"tools" is not valid JSON'),
        (b'{"custom_id": "a", "url": "/v1/responses", "body": {}}', "rendered by the server"),
        (b'[{"content": "a"}]', "role"),
        (b'{"messages": [], "continue_final_message": "false"}', "true or false"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_first_bad_line_is_named_and_the_old_output_stays(line, cause, tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(InvalidInput, match=f"^Line 201: .*{cause}"):
        encode(tmp_path / "in.jsonl", (b'"fine"\n\n' * 100 + line + b"\n") * 2, *TWO_WORKERS)
    assert (tmp_path / "out").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out"]


def test_reading_stays_a_few_batches_ahead_and_the_name_comes_last(tmp_path, monkeypatch):
    read, seen = [], []
    read_batches = job.read_batches

    def counted(*args):
        for batch in read_batches(*args):
            read.append(batch)
            yield batch

    def on_progress(*args, **fields):
        seen.append((len(read) - len(seen), (tmp_path / "out").exists()))

    monkeypatch.setattr(job, "read_batches", counted)
    monkeypatch.setattr("rich.progress.Progress.update", on_progress)
    encode(tmp_path / "in.txt", "\n".join(TEXTS), *TWO_WORKERS)
    assert len(seen) > 50
    assert max(ahead for ahead, _ in seen) == 5
    assert not any(exists for _, exists in seen)


def test_the_input_is_never_overwritten(tmp_path):
    with pytest.raises(InvalidInput, match="is the input too"):
        encode(tmp_path / "out", "precious")
    assert (tmp_path / "out").read_text() == "precious"


def test_the_command_works_in_a_pipe_and_shows_a_bar_on_a_terminal():
    ours, theirs = pty.openpty()
    terminal = {"stderr": theirs, "env": os.environ | {"TERM": "xterm"}}
    done = run("encode", "gpt2", "--input", "-", stdin=b"Hello world\n", **terminal)
    os.close(theirs)
    shown = os.read(ours, 65536)
    os.close(ours)
    assert done.stdout == b'{"count":2,"tokens":[15496,995]}\n'
    assert b"Encoding" in shown


def test_only_a_line_feed_ends_a_line(tmp_path):
    warnings = []
    rows = encode(tmp_path / "in.txt", "a\rb\r\n", warnings=warnings)
    assert rows == [row(load("smollm2").encode("a\rb"))]
    assert "carriage return" in warnings[0]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_no_byte_order_mark_if_it_starts_with_ascii(encoding, tmp_path):
    rows = encode(tmp_path / "in.txt", "Hello 🦉\n".encode(encoding))
    assert rows == [row(load("smollm2").encode("Hello 🦉"))]


def test_a_file_behind_dev_stdout_is_appended_to(tmp_path):
    (tmp_path / "log").write_text("old\n")
    with open(tmp_path / "log", "ab") as log:
        run("encode", "gpt2", "--input", "-", "--output", "/dev/stdout", stdin=b"a", stdout=log)
    assert (tmp_path / "log").read_text() == 'old\n{"count":1,"tokens":[64]}\n'


@pytest.mark.extended
@pytest.mark.parametrize("flags", [[], ["--input", "-"]])
def test_closed_standard_input_is_named(flags):
    done = run("encode", "gpt2", *flags, stdin=None, preexec_fn=lambda: os.close(0))
    assert done.stderr.startswith(b"tokenlane: Standard input is closed")


def test_ctrl_c_ends_a_wait_on_a_silent_pipe(tmp_path):
    command = [sys.executable, "-m", "tokenlane", "encode", folder("gpt2"), "--input", "-"]
    with subprocess.Popen(
        [*command, "--output", tmp_path / "out"],
        stdin=subprocess.PIPE,
        # A shell starts background jobs with the signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdin.write(b"a line\n" * 20_000)  # More than a pipe holds, so reading has begun.
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert os.listdir(tmp_path) == []
