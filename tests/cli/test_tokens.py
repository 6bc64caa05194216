import json
import os
import pty

import pytest

from tests.cli import command
from tests.support import folder


def run(name, model, *arguments, stdin=b""):
    return command.call(name, folder(model), *arguments, stdin=stdin)


def test_encode_reads_an_argument_a_file_or_standard_input(tmp_path):
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbfHello world")
    assert run("encode", "gpt2", "Hello world").stdout == b"15496 995\n"
    assert run("encode", "gpt2", "--file", tmp_path / "text").stdout == b"15496 995\n"
    assert run("count", "gpt2", stdin=b"Hello world").stdout == b"2\n"


@pytest.mark.extended
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_decode_undoes_encode(flags):
    text = "owl 🦉\r\n".encode()
    ids = run("encode", "gpt2", *flags, stdin=text).stdout
    assert command.run("decode", "gpt2", stdin=ids).stdout == text


def test_render_takes_a_request_or_plain_text():
    request = json.dumps({"messages": [{"role": "user", "content": "Hi"}]})
    rendered = json.loads(run("render", "smollm2", request, "--json").stdout)
    assert rendered["count"] == len(rendered["tokens"]) == 31
    assert run("render", "smollm2", "Hi").stdout.decode() == rendered["prompt"]


def test_render_never_takes_a_broken_json_file_for_a_message(tmp_path):
    (tmp_path / "chat.json").write_text('// a note\n[{"role": "user", "content": "Hi"}]')
    assert b"not valid JSON" in run("render", "smollm2", "--file", tmp_path / "chat.json").stderr


def test_render_honours_a_requests_limit():
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_prompt_tokens": 5}
    assert b"the limit is 5" in run("render", "smollm2", json.dumps(request)).stderr


def test_render_uses_a_system_text_beside_the_messages():
    system = {"role": "system", "content": "Be brief"}
    chat = [{"role": "user", "content": "Hi"}]
    beside = run("render", "smollm2", json.dumps({"system": "Be brief", "messages": chat}))
    assert beside.stdout == run("render", "smollm2", json.dumps([system, *chat])).stdout
    assert b"Be brief" in beside.stdout


def test_a_json_file_gives_the_template_in_it(tmp_path):
    file = tmp_path / "chat_template.json"
    file.write_text(json.dumps({"chat_template": '{{ "> " + messages[0].content }}'}))
    assert run("render", "gpt2", "Hi", "--chat-template", file).stdout == b"> Hi"


def test_a_files_name_is_counted_as_text_with_a_hint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text("Hello world", encoding="utf-16")
    done = run("count", "gpt2", "a.jsonl")
    assert done.stdout == b"4\n"
    assert b"--file" in done.stderr
    done = run("count", "gpt2", "--file", "a.jsonl")
    assert done.stdout == b"2\n"
    assert b"--input" in done.stderr


def test_a_terminal_gets_colours_and_no_escape_of_the_callers():
    ours, theirs = pty.openpty()
    environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"}
    command.run("encode", "gpt2", "Hello [red]\x1b[2J", stdout=theirs, env=environment)
    os.close(theirs)
    shown = os.read(ours, 4096)
    os.close(ours)
    assert b"mHello\x1b[0m" in shown
    assert b"\\x1b" in shown
    assert b"\x1b[2J" not in shown


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["decode", "gpt2", "13", "x"], b"", b"ids[1] is 'x'"),
        (["encode", "gpt2"], b"a\xff", b"not UTF-8 (byte 1)"),
        (["count", "gpt2", "--file", "no/such"], b"", b"Cannot read no/such"),
        (["render", "gpt2", "Hi"], b"", b"no chat template"),
        (["render", "smollm2", '[{"role"'], b"", b"not valid JSON"),
    ],
)
def test_an_error_is_one_line_with_the_cause(arguments, stdin, cause):
    done = run(*arguments, stdin=stdin)
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)
    assert cause in done.stderr
