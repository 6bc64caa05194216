"""A record's text is trained on, after the prompt that is served, or the record is refused."""

import bz2
import csv
import io
import json
import lzma
import subprocess
import sys

import pytest

from tests.chat.helpers import TOOL, calls, result, says
from tests.datasets.data_sets import as_lines, encode, run_job
from tests.datasets.test_data_records import LARK, OWL, SYSTEM, USER, rows_of, trained_text
from tests.support import folder, load
from tokenlane import InvalidInput, Renderer

THINKING = [USER, LARK | {"reasoning": "Dawn."}, USER, OWL | {"reasoning": "Night."}]
CALL = '<tool_call>\n{"name": "look_up", "arguments": {"word": "owl"}}\n</tool_call>'


def labelled(tmp_path, *records, flags=(), **options):
    return rows_of(tmp_path, *records, flags=["--labels", *flags], **options)


def as_rows(examples):
    return [
        {
            "input_ids": each.ids,
            "labels": [i if is_in else -100 for i, is_in in zip(each.ids, each.mask, strict=True)],
        }
        for each in examples
    ]


def expected(chat, tools=None, model="smollm2"):
    return as_rows(Renderer(load(model)).examples(chat, tools))


def test_a_split_record_keeps_its_id_on_each_row_and_is_counted(tmp_path):
    record = {"id": "a", "messages": THINKING}
    rows = labelled(tmp_path, record, model="qwen3")
    assert rows == [{"id": "a"} | row for row in expected(THINKING, model="qwen3")]
    assert len(rows) == 2
    counting = {"inputs": [tmp_path / "in.jsonl"], "command": "count", "model": "qwen3"}
    assert "split: 1, into 2 rows.\n  1 because the template removes old" in run_job(**counting)
    counts = json.loads(run_job(counting.pop("inputs"), "--json", **counting))
    trained = sum(label != -100 for row in rows for label in row["labels"])
    assert (counts["records"], counts["split_rows"], counts["trained_tokens"]) == (1, 2, trained)


def test_one_row_is_the_example_or_a_bad_record(tmp_path):
    chat = [USER, LARK, *THINKING[2:]]
    rows = labelled(tmp_path, chat, flags=["--one-row"], model="qwen3")
    assert rows == as_rows([Renderer(load("qwen3")).example(chat)])
    with pytest.raises(InvalidInput, match="would lose the reasoning"):
        labelled(tmp_path, THINKING, flags=["--one-row"], model="qwen3")


@pytest.mark.parametrize(
    ("record", "chat"),
    [
        ({"system": "Be brief.", "prompt": "Who hoots?", "completion": "An owl."}, [SYSTEM, USER]),
        ({"system_prompt": "Be brief.", "messages": [USER, OWL]}, [SYSTEM, USER]),
        ({"prompt": [SYSTEM], "completion": [USER, OWL]}, [SYSTEM, USER]),
        ({"prompt": "Hi", "completion": [USER, OWL]}, [says("user", "Hi"), USER]),
        ({"prompt": [USER], "completion": [USER, OWL]}, [USER]),
        ({"messages": [USER, OWL], "question": "Who hoots?", "source": "a bird book"}, [USER]),
        ({"messages": [USER, OWL], "prompt": "Who hoots?"}, [USER]),
        ({"messages": [USER, OWL], "problem": "Who hoots?", "answer": "Strix"}, [USER]),
        ({"messages": [USER, OWL | {"tool_calls": "[]"}], "reasoning": "off"}, [USER]),
        ({"messages": json.dumps([USER, OWL])}, [USER]),
        (
            {"system": "Be brief.\n", "messages": [SYSTEM | {"weight": 0}, USER, OWL]},
            [SYSTEM, USER],
        ),
    ],
)
def test_each_text_of_a_record_is_in_its_chat(tmp_path, record, chat):
    assert labelled(tmp_path, record) == expected([*chat, OWL])


@pytest.mark.parametrize(
    "record",
    [
        {
            "system": "Be brief.",
            "question": "Who hoots?",
            "chosen": "An owl.",
            "rejected": "A lark.",
        },
        {
            "input": {"messages": [SYSTEM, USER], "tools": None},
            "preferred_output": [OWL],
            "non_preferred_output": [LARK],
        },
        {"messages": [SYSTEM, USER, OWL], "chosen": "An owl.", "rejected": "A lark."},
        {
            "system": "Be brief.",
            "messages": [USER, OWL],
            "chosen": [USER, OWL],
            "rejected": [USER, LARK],
        },
    ],
)
def test_a_preference_keeps_its_question(tmp_path, record):
    [row] = labelled(tmp_path, record)
    [chosen], [rejected] = (expected([SYSTEM, USER, answer]) for answer in (OWL, LARK))
    assert (row["labels"], row["rejected_ids"]) == (chosen["labels"], rejected["input_ids"])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [USER, OWL], "images": ["owl.png"]}, "'images' would be lost"),
        ({"messages": [USER, OWL], "context": "At night."}, "'context' would not be"),
        ({"messages": [USER, OWL], "prompt": "Who sings?"}, "'prompt' and 'messages'"),
        ({"messages": [USER, OWL], "rejected_response": "No."}, "'rejected_response' would not"),
        ([USER, says("assistant", [{"type": "text", "text": "a", "train": False}])], "not at all"),
        ({"text": "Who hoots?", "answer": "An owl."}, "'answer' would not be"),
        ({"text": "An owl.", "system": "Be brief."}, "'system' would not be"),
        ({"prompt": "a", "completion": "b", "reasoning": "c"}, "'reasoning' would not be"),
        ({"prompt": "a", "completion": "b", "tools": [TOOL]}, "'tools' would not be"),
        ({"instruction": "a", "input": "b", "context": "c", "output": "d"}, "'context' would not"),
        ({"riddle": "Who hoots?", "chosen": "Owl", "rejected": "Lark"}, "'riddle' would not be"),
        ({"prompt": "a", "completion": "b", "label": 0}, '"label" is false'),
        ({"messages": [USER, OWL], "kto_tag": False}, '"kto_tag" is false'),
    ],
)
def test_a_record_with_a_part_that_cannot_be_trained_on_is_bad(tmp_path, record, cause):
    with pytest.raises(InvalidInput, match=cause):
        labelled(tmp_path, record)


@pytest.mark.parametrize("model", ["llama-3.1", "phi-3", "t5"])
def test_a_text_that_has_its_bos_or_eos_gets_no_second(tmp_path, model):
    tok = load(model)
    [plain] = labelled(tmp_path, {"text": "An owl."}, model=model)
    whole = tok.decode(plain["input_ids"], skip_special_tokens=False)
    [row] = labelled(tmp_path, {"text": whole}, model=model)
    for token_id in {tok.bos_token_id, tok.eos_token_id} - {None}:
        assert row["input_ids"].count(token_id) == plain["input_ids"].count(token_id) < 2


@pytest.mark.parametrize("model", ["qwen3", "gpt-oss", "glm-4.6"])
@pytest.mark.parametrize(
    "turn",
    [
        {"from": "gpt", "value": f"<think>\nLook.\n</think>\n\n{CALL}"},
        {"from": "function_call", "value": f"<think>Look.</think>{CALL[12:-13]}"},
        {"from": "function_call", "value": f"Look.</think>\n{CALL}".replace('"', "'")},
    ],
)
def test_sharegpts_tags_become_the_models_own_format(tmp_path, model, turn):
    turns = [
        {"from": "human", "value": "Who hoots?"},
        turn,
        {"from": "tool", "value": "<tool_response>\nA bird.\n</tool_response>"},
        {"from": "gpt", "value": "<think>Night.</think>An owl."},
    ]
    chat = [USER, calls(reasoning="Look."), result(), THINKING[3]]
    rows = labelled(tmp_path, {"conversations": turns, "tools": [TOOL]}, model=model)
    assert rows == expected(chat, [TOOL], model)


# The system text of Nous Research's Hermes function-calling data, around its list of tools.
HERMES = (
    "You are a function calling AI model. You are provided with function signatures within "
    "<tools> </tools> XML tags. You may call one or more functions to assist with the user query. "
    "Don't make assumptions about what values to plug into functions.\n<tools>\nLIST\n</tools>\n"
    "For each function call return a json object with function name and arguments within "
    "<tool_call> </tool_call> tags with the following schema:\n<tool_call>\n"
    "{'arguments': <args-dict>, 'name': <function-name>}\n</tool_call>\n"
)
PYDANTIC = (
    "Use the following pydantic model json schema for each tool call you will make: "
    "{'title': 'FunctionCall', 'type': 'object', 'properties': {'name': {'type': 'string'}}} "
)
OTHER_TOOL = {"name": "now", "description": "Tells the {time.", "parameters": {"type": "object"}}
EXAMPLE = 'Call it so: {"name": "look_up", "parameters": {"word": "owl"}}'


@pytest.mark.parametrize("model", ["qwen3", "gpt-oss"])
@pytest.mark.parametrize(
    ("system", "kept"),
    [
        (HERMES.replace("LIST", repr([TOOL])), None),
        (HERMES.replace("LIST", json.dumps(TOOL)).replace("For each", PYDANTIC + "For each"), None),
        (f"Be brief.\n\n{HERMES.replace('LIST', json.dumps([TOOL], indent=2))}", "Be brief."),
        (f"Be brief.\n{json.dumps(TOOL['function'])}\nBe kind.", "Be brief.\nBe kind."),
        (f"<tools>{[TOOL, OTHER_TOOL]}</tools>", f"<tools>{[OTHER_TOOL]}</tools>"),
        (f"<tools>{[OTHER_TOOL, TOOL]}</tools>", f"<tools>{[OTHER_TOOL]}</tools>"),
        (EXAMPLE, EXAMPLE),
    ],
    ids=["python", "pydantic", "own words", "no tags", "first", "last", "a call"],
)
def test_tools_that_the_system_text_has_too_are_listed_once(tmp_path, model, system, kept):
    record = {"messages": [says("system", system), USER, OWL], "tools": json.dumps([TOOL])}
    chat = [says("system", kept), USER, OWL] if kept else [USER, OWL]
    assert labelled(tmp_path, record, model=model) == expected(chat, [TOOL], model)


def test_tools_are_listed_once_in_each_shape_of_record(tmp_path):
    system = HERMES.replace("LIST", repr([TOOL]))
    turns = [{"from": "system", "value": system}, {"from": "human", "value": "Who hoots?"}]
    shared = {"system": system, "tools": [TOOL]}
    [prompt] = rows_of(tmp_path, shared | {"conversations": turns}, model="qwen3")
    assert prompt["tokens"] == Renderer(load("qwen3")).render([USER], tools=[TOOL]).ids
    pair = {"prompt": [USER], "chosen": [OWL], "rejected": [LARK], "tools": [TOOL]}
    assert labelled(tmp_path, pair | shared, model="qwen3") == labelled(
        tmp_path, pair, model="qwen3"
    )


@pytest.mark.parametrize(
    "listed", [repr(TOOL).replace("Looks", "Digs"), repr(TOOL).replace("Looks", "Let's look")]
)
def test_a_tool_whose_two_copies_do_not_agree_is_a_bad_record(tmp_path, listed):
    chat = [says("system", HERMES.replace("LIST", listed)), USER, OWL]
    with pytest.raises(InvalidInput, match="'look_up' is both in its system text and in"):
        labelled(tmp_path, {"messages": chat, "tools": [TOOL]}, model="qwen3")


LOOK_UP = {"name": "look_up", "arguments": {"word": "owl"}}
XML_CALL = "<function=look_up>\n<parameter=word>\nowl\n</parameter>\n</function>"
GLM_CALL = "look_up<arg_key>word</arg_key><arg_value>owl</arg_value>"


@pytest.mark.parametrize(
    "turns",
    [
        [says("assistant", "Wait."), says("tool_call", json.dumps(LOOK_UP))],
        [says("function_call", f"Wait.{CALL}")],
        [says("assistant", "Wait.", function_call=LOOK_UP)],
        [says("assistant", "Wait.", tool_calls=json.dumps([LOOK_UP | {"id": "a"}]))],
        [says("assistant", f"{CALL}\nWait.")],
        [says("assistant", [{"type": "text", "text": f"Wait.{CALL}"}])],
        [says("assistant", f"Wait.<tool_call>\\n{LOOK_UP}\\n</tool_call>")],
        [says("assistant", f"Wait.\n<tool_call>\n{XML_CALL}\n</tool_call>")],
        [says("assistant", f"Wait.\n<tool_call>{GLM_CALL}</tool_call>")],
    ],
)
def test_each_way_to_write_a_call_becomes_the_models_own(tmp_path, turns):
    messages = [USER, *turns, says("observation", "A bird."), OWL]
    rows = labelled(
        tmp_path, {"messages": messages, "functions": [TOOL["function"]]}, model="gpt-oss"
    )
    assert rows == expected([USER, calls(content="Wait."), result(), OWL], [TOOL], "gpt-oss")


@pytest.mark.parametrize(
    "call",
    ["[]", XML_CALL.replace("owl", "\ud800"), "{'name': 'look_up', 'arguments': {'word': b'owl'}}"],
)
def test_a_call_that_is_none_is_a_bad_record(tmp_path, call):
    chat = [USER, says("assistant", f"<tool_call>{call}</tool_call>")]
    with pytest.raises(InvalidInput, match=r"Its (function_)?call"):
        labelled(tmp_path, {"messages": chat, "tools": [TOOL]}, model="qwen3")


def test_a_call_in_a_prompt_is_not_trained_on(tmp_path):
    prompt = [USER, {"from": "function_call", "value": json.dumps(LOOK_UP)}, result()]
    rows = labelled(tmp_path, {"prompt": prompt, "completion": [OWL]}, model="qwen3")
    assert rows == expected([USER, calls(weight=0), result(), OWL], model="qwen3")


def test_a_number_as_an_answer_and_an_object_as_a_result_are_their_json(tmp_path):
    chats = [[USER, calls(), result(content), OWL] for content in ({"n": 1}, '{"n": 1}')]
    rows = labelled(tmp_path, chats[0], {"instruction": "Who hoots?", "output": 4}, model="qwen3")
    assert rows == [
        *expected(chats[1], model="qwen3"),
        *expected([USER, says("assistant", "4")], model="qwen3"),
    ]


def test_reasoning_that_a_turn_has_twice_is_trained_once(tmp_path):
    twice = says("assistant", "<think>Night.</think>An owl.", reasoning_content="Night.")
    assert labelled(tmp_path, [USER, twice], model="qwen3") == expected(THINKING[2:], model="qwen3")


@pytest.mark.parametrize(
    "text",
    [
        "End it with `</think>`.",
        "<tool_call>{name}</tool_call>\nis the form.",
        f"Write:\n```\n{CALL}\n```",
    ],
)
def test_an_answer_that_shows_a_tag_is_trained_as_it_is(tmp_path, text):
    chat = [USER, says("assistant", text)]
    assert labelled(tmp_path, chat, model="gpt-oss") == expected(chat, model="gpt-oss")


def as_csv(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_any_cell_of_a_table_may_hold_messages(tmp_path, write):
    pair = {"prompt": [USER], "chosen": [OWL], "rejected": LARK}
    table = as_csv(pair, map(write, pair.values()))
    assert encode(tmp_path / "in.csv", table, "--labels") == labelled(tmp_path, pair)
    with pytest.raises(InvalidInput, match="'prompt' is not valid JSON"):
        encode(tmp_path / "in.csv", table.replace("}]", "]", 1), "--labels")


def test_an_answer_that_is_other_json_stays_a_text(tmp_path):
    answer = '{"from": "EUR", "value": 3}'
    table = as_csv(["instruction", "output"], ["Who hoots?", answer])
    rows = encode(tmp_path / "in.csv", table, "--labels")
    assert rows == expected([USER, says("assistant", answer)])


def test_a_table_loses_no_question_and_no_answer(tmp_path):
    with pytest.raises(InvalidInput, match="'answer' would not be"):
        encode(tmp_path / "in.csv", "question,answer\nSix times seven?,42\n", "--labels")
    with pytest.raises(InvalidInput, match="--prompt-column"):
        encode(tmp_path / "in.csv", "text,bird\nWho?,Owl\n", "--labels", "--answer-column", "bird")
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pair = {"riddle": ["Who hoots?"], "chosen": ["Owl"], "rejected": ["Lark"]}
    parquet.write_table(arrow.table(pair), tmp_path / "in.parquet")
    with pytest.raises(InvalidInput, match="'riddle' would not be"):
        encode(tmp_path / "in.parquet", None, "--labels")


def test_tags_stay_text_where_a_model_has_no_format_or_a_turn_only_speaks_of_them(tmp_path):
    chat = [USER, says("assistant", f"<think>Hm</think>{CALL}")]
    assert labelled(tmp_path, chat) == expected(chat)
    chat = [USER, says("assistant", f"Write {CALL} or <think>x</think>.")]
    [row] = labelled(tmp_path, chat, model="gpt-oss")
    assert chat[1]["content"] in trained_text(row["input_ids"], row["labels"], "gpt-oss")


def test_an_integer_that_parquet_has_widened_is_trained_as_one(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    records = []
    for kind, value in (("integer", 2), ("number", 2.5), ("number", 3.0)):
        tool = {"name": "look_up", "parameters": {"properties": {"n": {"type": kind}}}}
        records.append({"messages": [USER, calls({"n": value})], "tools": json.dumps([tool])})
    parquet.write_table(arrow.Table.from_pylist(records), tmp_path / "in.parquet")
    rows = encode(tmp_path / "in.parquet", None, "--labels", model="qwen3")
    texts = [trained_text(row["input_ids"], row["labels"], "qwen3") for row in rows]
    assert [text.partition('"n": ')[2].partition("}")[0] for text in texts] == ["2", "2.5", "3.0"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "Rules;Riddle;Text;Bird\nBe brief.;Who hoots?;Notes;An owl.\n"),
        (
            "in.jsonl",
            '{"rules": "Be brief.", "riddle": "Who hoots?", "bird": "An owl.", "text": "a"}',
        ),
    ],
)
def test_named_columns_make_a_chat_of_any_table(tmp_path, name, content):
    flags = ["--labels", "--system-column", "rules", "--prompt-column", "riddle"]
    rows = encode(tmp_path / name, content, *flags, "--answer-column", "bird")
    assert rows == expected([SYSTEM, USER, OWL])
    [row] = encode(
        tmp_path / name, None, *flags, "--chosen-column", "bird", "--rejected-column", "rules"
    )
    assert trained_text(row["rejected_ids"], row["rejected_labels"]) == "Be brief.<|im_end|>"
    with pytest.raises(InvalidInput, match="'owl'"):
        encode(tmp_path / name, None, *flags, "--answer-column", "owl")


def test_a_length_limit_sets_a_record_aside_or_drops_its_old_turns(tmp_path):
    long = [SYSTEM, says("user", "Who? " * 50), LARK, USER, OWL]
    flags = ["--max-length", "40", "--bad-records", tmp_path / "bad.jsonl"]
    short = expected([SYSTEM, USER, OWL])
    assert labelled(tmp_path, long, "An owl. " * 20, [SYSTEM, USER, OWL], flags=flags) == short
    assert len((tmp_path / "bad.jsonl").read_text().splitlines()) == 2
    assert labelled(tmp_path, long, flags=[*flags, "--overflow", "drop_oldest"]) == short


def test_both_answers_of_a_pair_lose_the_same_turns(tmp_path):
    pair = {"prompt": [SYSTEM, USER, LARK, USER], "chosen": [OWL], "rejected": "No. " * 9}
    [row] = labelled(tmp_path, pair, flags=["--max-length", "45", "--overflow", "drop_oldest"])
    assert row["input_ids"] == expected([SYSTEM, USER, OWL])[0]["input_ids"]


@pytest.mark.parametrize("model", ["smollm2", "llama-3.1", "qwen3"])
def test_dpo_gets_texts_that_encode_to_the_served_ids(tmp_path, model):
    pair = {"prompt": [USER], "chosen": [OWL], "rejected": [LARK]}
    [row] = rows_of(tmp_path, pair, flags=["--dpo"], model=model)
    tok = load(model)
    assert tok.encode(row["prompt"]) == row["prompt_ids"] == Renderer(tok).render([USER]).ids
    assert tok.encode(row["prompt"] + row["chosen"]) == row["prompt_ids"] + row["chosen_ids"]
    assert row["rejected"].endswith(f"A lark.{tok.decode(row['rejected_ids'][-1:])}")
    with pytest.raises(InvalidInput, match="spells a control token"):
        rows_of(tmp_path, pair | {"chosen": row["chosen"]}, flags=["--dpo"], model=model)


def test_count_shows_a_few_records_with_their_trained_tokens_marked(tmp_path):
    chat = [SYSTEM, says("user", "[red]\x1b[2J"), OWL]
    (tmp_path / "in.jsonl").write_text(as_lines([chat] * 3))
    shown = run_job([tmp_path / "in.jsonl"], "--show", "2", command="count")
    assert shown.count("[red]\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦An owl.<|im_end|>⟧") == 2
    [row] = expected(chat)
    assert f"Trained tokens    12 ({4 / len(row['input_ids']):.1%})" in shown


@pytest.mark.parametrize(
    "content", ["Hello world\nAn owl hoots\n", "1,Hello\n2,An owl\n", "a\nb\n"]
)
def test_a_table_that_may_have_no_header_is_refused(tmp_path, content):
    with pytest.raises(InvalidInput, match="Line 1 may be a record and not a header"):
        encode(tmp_path / "in.csv", content)


@pytest.mark.parametrize("header", ["review", "Review text,Stars"])
def test_a_header_that_is_unlike_its_rows_is_believed(tmp_path, header):
    stars = ",5" * header.count(",")
    assert len(encode(tmp_path / "in.csv", f"{header}\nAn owl{stars}\nA lark{stars}\n")) == 2


@pytest.mark.parametrize(("suffix", "compress"), [("xz", lzma.compress), ("bz2", bz2.compress)])
def test_an_archive_gives_all_its_streams_or_an_error(tmp_path, suffix, compress):
    path, stream = tmp_path / f"in.txt.{suffix}", compress(b"An owl.\n" * 3)
    assert len(encode(path, stream + bytes(2**17) + stream + bytes(4))) == 6
    for damaged in (b"X" + stream[1:], stream[:-5], stream[:20] + b"X" + stream[21:]):
        with pytest.raises(InvalidInput, match="cannot be read"):
            encode(path, stream + damaged)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_an_archive_of_no_bytes_is_damaged(tmp_path, suffix):
    with pytest.raises(InvalidInput, match="it is empty"):
        encode(tmp_path / f"in.txt.{suffix}", b"")


def test_a_run_with_no_good_record_leaves_the_old_files_alone(tmp_path):
    old = [tmp_path / "out", tmp_path / "bad.jsonl"]
    for path in old:
        path.write_text("old")
    with pytest.raises(InvalidInput, match=r"No record is good. Line 1: Its 'text' is null"):
        rows_of(tmp_path, {"text": None}, flags=["--bad-records", old[1]])
    assert [path.read_text() for path in old] == ["old", "old"]


def test_a_file_behind_standard_input_is_not_replaced(tmp_path):
    path = tmp_path / "s.jsonl"
    path.write_text('"An owl."\n')
    with path.open() as file:
        line = [sys.executable, "-m", "tokenlane", "encode", folder("gpt2"), "--input", "-"]
        done = subprocess.run([*line, "--output", path], stdin=file, capture_output=True)
    assert (done.returncode > 0, path.read_text()) == (True, '"An owl."\n')
    assert b"is the input too" in done.stderr
