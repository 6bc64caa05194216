"""Each shape of record: its prompt's ids, its labels and its count."""

import json
import os
import pty
from collections import Counter

import pytest

from tests.cli.command import run
from tests.datasets.data_sets import as_lines, encode, row, run_job
from tests.support import load
from tokenlane import InvalidInput, Renderer
from tokenlane.datasets.job import Totals

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Who hoots?"}
OWL = {"role": "assistant", "content": "An owl."}
LARK = {"role": "assistant", "content": "A lark."}
SHAREGPT = [{"from": "human", "value": "Who hoots?"}, {"from": "gpt", "value": "An owl."}]


def rows_of(tmp_path, *records, flags=(), **options):
    return encode(tmp_path / "in.jsonl", as_lines(records), *flags, **options)


def trained_text(ids, labels, model="smollm2"):
    assert all(label in (token_id, -100) for token_id, label in zip(ids, labels, strict=True))
    return load(model).decode([label for label in labels if label != -100])


def test_other_shapes_of_a_prompt(tmp_path):
    ids = Renderer(load("smollm2")).render([SYSTEM, USER]).ids
    body = {"model": "m", "messages": [SYSTEM, USER], "max_tokens": 5}
    rows = rows_of(
        tmp_path,
        {"system": "Be brief.", "messages": [USER]},
        {"system": "Be brief.", "conversations": SHAREGPT[:1]},
        {"system": "Be brief.", "instruction": "Who hoots?", "input": ""},
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body},
        {"custom_id": "b", "url": "/v1/embeddings", "body": {"input": "Hello world"}},
    )
    assert rows == [row(ids)] * 3 + [row(ids, id="a"), row([19556, 905], id="b")]


def test_sharegpt_calls_and_results_become_openais(tmp_path):
    function = {"name": "find", "arguments": {"q": "owl"}}
    turns = [
        SHAREGPT[0],
        {"from": "function_call", "value": json.dumps(function)},
        {"from": "observation", "value": "A bird."},
    ]
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
    chat = [USER, call, {"role": "tool", "content": "A bird."}]
    tools = [{"name": "find", "parameters": {"type": "object"}}]
    rows = rows_of(tmp_path, {"conversations": turns, "tools": json.dumps(tools)}, model="qwen3")
    assert rows == [row(Renderer(load("qwen3")).render(chat, tools=tools).ids)]


@pytest.mark.parametrize(
    ("record", "same_as", "warning"),
    [
        ({"prompt": "a", "completion": "b"}, "a", "its answer is left out"),
        ({"prompt": "a", "chosen": 1, "rejected": 0}, "a", "its answer is left out"),
        ({"conversations": SHAREGPT}, [USER, OWL], "an empty turn is opened"),
    ],
)
def test_training_data_without_labels_gets_one_warning(tmp_path, record, same_as, warning):
    warnings = []
    rows = rows_of(tmp_path, "fine", record, record, warnings=warnings)
    assert rows[1:2] == rows_of(tmp_path, same_as)
    [shown] = warnings
    assert shown.startswith("Line 2: ")
    assert warning in shown
    assert "--labels" in shown


@pytest.mark.parametrize(
    "record",
    [
        [USER, OWL],
        {"messages": [USER, OWL]},
        {"conversations": SHAREGPT},
        {"prompt": [USER], "completion": [OWL]},
        {"prompt": [USER], "completion": "An owl."},
        {"prompt": "Who hoots?", "completion": [OWL]},
        {"prompt": [USER], "response": "An owl.", "label": True},
        {"instruction": "Who hoots?", "output": "An owl."},
        {"instruction": "Who hoots?", "context": "", "response": "An owl."},
    ],
)
def test_each_shape_of_a_chat_trains_on_its_reply(tmp_path, record):
    [made] = rows_of(tmp_path, record, flags=["--labels"])
    rendered = Renderer(load("smollm2")).render([USER, OWL], add_generation_prompt=False)
    assert made["input_ids"] == rendered.ids
    assert trained_text(made["input_ids"], made["labels"]) == "An owl.<|im_end|>"


@pytest.mark.parametrize(
    ("record", "flags", "trained"),
    [
        ([USER, LARK, USER, OWL], [], "A lark.<|im_end|>An owl.<|im_end|>"),
        ([USER, LARK, USER, OWL], ["--last-turn-only"], "An owl.<|im_end|>"),
        ([USER, LARK, USER, OWL | {"weight": 0}], [], "A lark.<|im_end|>"),
        ({"prompt": [USER, LARK, USER], "completion": [OWL]}, [], "An owl.<|im_end|>"),
        (
            {"prompt": [USER, LARK | {"role": "gpt"}, USER], "completion": [OWL]},
            [],
            "An owl.<|im_end|>",
        ),
        ({"text": "An owl."}, [], "An owl.<|im_end|>"),
        ({"text": "An owl.<|im_end|>"}, [], "An owl.<|im_end|>"),
        ({"text": "An owl."}, ["--no-add-special-tokens"], "An owl."),
    ],
)
def test_what_is_trained_on(tmp_path, record, flags, trained):
    [made] = rows_of(tmp_path, record, flags=["--labels", *flags])
    assert trained_text(made["input_ids"], made["labels"]) == trained


@pytest.mark.parametrize("model", ["gpt2", "phi-3", "llama-3.1"])
@pytest.mark.parametrize("cut", [6, 7, 9])
def test_a_text_prompt_keeps_the_ids_that_it_is_served_as(tmp_path, model, cut):
    text = "An owl sleeps by day."
    record = {"prompt": text[:cut], "completion": text[cut:]}
    [made] = rows_of(tmp_path, record, flags=["--labels"], model=model)
    tokenizer = load(model)
    served = tokenizer.encode(text[:cut])
    assert made["input_ids"][: len(served)] == served
    assert made["labels"] == [-100] * len(served) + made["input_ids"][len(served) :]
    assert tokenizer.decode(made["input_ids"], skip_special_tokens=True) == text
    assert made["input_ids"][-1] == tokenizer.eos_token_id


EARLIER = [USER, {"role": "assistant", "content": "Who?"}, USER]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": EARLIER, "chosen": [OWL], "rejected": [LARK]},
        {"chosen": [*EARLIER, OWL], "rejected": [*EARLIER, LARK]},
        {"prompt": "?", "messages": [], "chosen": [*EARLIER, OWL], "rejected": [*EARLIER, LARK]},
        {"conversations": EARLIER, "chosen": SHAREGPT[1], "rejected": "A lark."},
    ],
)
def test_a_preference_gives_both_sides(tmp_path, record):
    [made] = rows_of(tmp_path, record, flags=["--labels"])
    render = Renderer(load("smollm2")).render
    assert made["chosen_ids"] == render([*EARLIER, OWL], add_generation_prompt=False).ids
    assert made["rejected_ids"] == render([*EARLIER, LARK], add_generation_prompt=False).ids
    assert trained_text(made["input_ids"], made["labels"]) == "An owl.<|im_end|>"
    assert trained_text(made["rejected_ids"], made["rejected_labels"]) == "A lark.<|im_end|>"


@pytest.mark.parametrize("record", [[USER], {"prompt": "a"}, {"prompt": "a", "completion": ""}])
def test_a_record_with_nothing_to_train_on_is_bad(tmp_path, record):
    with pytest.raises(InvalidInput, match=r"(?i)^Line 1: .*nothing to train"):
        rows_of(tmp_path, record, flags=["--labels"])


def test_an_instructions_context_and_history_are_in_its_prompt(tmp_path):
    record = {"instruction": "Who", "context": "hoots?", "history": [["Who hoots?", "A lark."]]}
    chat = [USER, LARK, {"role": "user", "content": "Who\n\nhoots?"}]
    assert rows_of(tmp_path, record) == [row(Renderer(load("smollm2")).render(chat).ids)]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, '"label" is false'),
        ({"prompt": "a", "completion": "b", "label": "FALSE"}, '"label" is false'),
        ({"instruction": "a", "output": "b", "history": ["cd"]}, '"history" must be a list of'),
        ({"custom_id": "1", "url": "/v1/embeddings", "body": {"input": ["a"]}}, r'not \["a"\]'),
        ({"prompt": [1, 2], "completion": "b"}, r"a text or a list of messages, not \[1, 2\]"),
    ],
)
def test_a_record_that_would_teach_the_wrong_thing_is_bad(tmp_path, record, cause):
    with pytest.raises(InvalidInput, match=cause):
        rows_of(tmp_path, record, flags=["--labels"])


def test_count_takes_answered_records_whole(tmp_path):
    answered = [[USER, OWL], {"prompt": "Who", "completion": " hoots?"}]
    lengths = [len(made["input_ids"]) for made in rows_of(tmp_path, *answered, flags=["--labels"])]
    lengths += [made["count"] for made in rows_of(tmp_path, [USER], "An owl.")]
    (tmp_path / "in.jsonl").write_text(as_lines([*answered, [USER], "An owl."]))
    counts = json.loads(run_job([tmp_path / "in.jsonl"], "--json", command="count"))
    assert (counts["records"], counts["count"]) == (4, sum(lengths))
    assert [counts[key] for key in ("min", "p50", "max")] == [sorted(lengths)[i] for i in (0, 1, 3)]


def test_percentiles_and_the_histogram():
    totals = Totals(lengths=Counter([0, *range(4, 13)]))
    assert [totals.percentile(percent) for percent in (0, 50, 90, 91)] == [0, 7, 11, 12]
    bars = [(range(1), 1), (range(1, 2), 0), (range(2, 4), 0), (range(4, 8), 4), (range(8, 16), 5)]
    assert totals.histogram() == bars
    assert (Totals().percentile(50), Totals().histogram()) == (None, [])


@pytest.mark.extended
def test_the_count_command_gives_json_and_on_a_terminal_a_histogram(tmp_path):
    (tmp_path / "a.txt").write_text("".join("a" + " a" * more + "\n" for more in range(100)))
    flags = ["--input", tmp_path / "a.txt", "--max-model-len", "97"]
    assert json.loads(run("count", "gpt2", *flags, "--json").stdout) == {
        "records": 100,
        "count": 5050,
        "min": 1,
        "p50": 50,
        "p90": 90,
        "p95": 95,
        "p99": 99,
        "max": 100,
        "max_model_len": 97,
        "too_long": 3,
        "bad_records": 0,
    }
    ours, theirs = pty.openpty()
    run("count", "gpt2", *flags, stdout=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    shown = os.read(ours, 65536).decode()
    os.close(ours)
    assert "Over the context  3" in shown
    [longest_bar] = [line for line in shown.splitlines() if "█" * 40 in line]
    assert longest_bar.split()[:4] == ["64", "to", "127", "37"]
