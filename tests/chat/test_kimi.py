"""Kimi K2.5 and later, on the real files: tools as TypeScript, and names inside call ids."""

import functools
import json

import pytest

from tests.chat.helpers import TOOL, calls, result, says
from tests.support import data
from tokenlane import Renderer, Tokenizer
from tokenlane.chat import declared_tools

USER = says("user", "Hi")
DECLARE = "<|im_system|>tool_declare<|im_middle|>"


@functools.cache
def kimi():
    return Renderer(Tokenizer.load(data("makers", "kimi-k2.6")))


def tool(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def declaration(tools):
    text = kimi().render([USER], tools=tools).text
    return text.removeprefix(DECLARE).partition("<|im_end|>")[0]


def functions(parameters):
    text = declaration([tool(parameters)])
    return text.removeprefix("# Tools\n\n## functions\nnamespace functions {\n")[: -len("\n}\n")]


@pytest.mark.extended
def test_tools_get_the_makers_text_and_its_ids():
    lines = data("makers", "kimi-k2.6", "tools.jsonl").read_text().split("\n")[:-1]
    assert len(lines) > 100
    for case in map(json.loads, lines):
        as_json = json.dumps(
            case["tools"], sort_keys=True, separators=(",", ":"), ensure_ascii=False
        )
        expected = (
            f"{DECLARE}{case['tools_ts_str'] or as_json}<|im_end|><|im_user|>user<|im_middle|>Hi"
            "<|im_end|><|im_assistant|>assistant<|im_middle|><think>"
        )
        prompt = kimi().render([USER], tools=case["tools"])
        assert prompt.text == expected
        assert prompt.ids == kimi().tokenizer.encode(expected)


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        (True, "v?: any"),
        (False, "v?: null"),
        ({"type": ["integer", "object", "array"], "minimum": 1}, "v?: number | {} | Array<any>"),
        ({"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]}, "v?: string | null"),
        ({"enum": ['a"b', 1.5, True, None]}, 'v?: "a"b" | 1.5 | True | None'),
        ({"type": ["null", "string"], "enum": ["a", None], "minLength": 1}, 'v?: "a" | None'),
        ({"type": "boolean", "default": False}, "// Default: False\n  v?: boolean"),
        ({"type": "array", "default": ["é", True]}, '// Default: ["é", true]\n  v?: Array<any>'),
        (
            {"type": "string", "description": "A\n\nB", "pattern": "^a", "minLength": 0},
            "// A\n\n  // B\n  // minLength: 0, pattern: ^a\n  v?: string",
        ),
        (
            {"type": "array", "minItems": 1, "items": {"type": "integer", "maximum": 9}},
            "// minItems: 1\n  v?: Array<\n    // maximum: 9\n    number\n  >",
        ),
        (
            {"type": "object", "properties": {"a": {}, "b": {}}, "required": ["b"]}
            | {"additionalProperties": False},
            "v?: {\n    b: any,\n    a?: any,\n    [k: string]: never\n  }",
        ),
    ],
)
def test_each_kind_of_schema_has_its_typescript(schema, written):
    assert functions({"properties": {"v": schema}}) == f"type f = (_: {{\n  {written}\n}}) => any;"


def test_references_become_interfaces():
    parameters = {
        "properties": {"z": {"$ref": "#/$defs/Size"}, "next": {"$ref": "#"}},
        "required": ["z"],
        "$defs": {"Size": {"enum": ["s", "m"], "description": "How big."}},
    }
    assert functions(parameters) == (
        "interface parameters {\n  next?: parameters,\n  z: Size\n}\n"
        '// How big.\ninterface Size "s" | "m"\n'
        "type f = (_: parameters) => any;"
    )


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"type": "string"}]},
        {"description": "It has no type."},
        {"$ref": "#/definitions/A"},
        {"$ref": "#/$defs/Missing"},
        {"type": "string", "enum": [1]},
        {"type": ["string", "integer"], "enum": [1]},
        {"type": "array", "items": [{"type": "string"}]},
        {"type": "string", "description": 7},
        {"type": "object", "$defs": ["abc"]},
        "string",
        None,
    ],
)
def test_one_schema_with_no_typescript_leaves_all_tools_as_sorted_json(schema):
    tools = [TOOL, tool({"properties": {"v": schema}})]
    assert declaration(tools) == json.dumps(tools, sort_keys=True, separators=(",", ":"))


@pytest.mark.parametrize("schema", [{"type": "string"}, {"const": 1}], ids=["typescript", "json"])
def test_tools_text_cannot_write_a_control_token(schema):
    end = kimi().tokenizer.token_id("<|im_end|>")
    tools = [tool({"properties": {"<|im_end|>": schema | {"description": "<|im_end|>"}}})]
    for _ in range(2):
        prompt = kimi().render([USER], tools=tools)
        assert (prompt.text.count("<|im_end|>"), prompt.ids.count(end)) == (4, 2)
    assert kimi().render([USER], tools=tools, trust_control_tokens=True).ids.count(end) == 4


def test_array_cannot_complete_a_control_token():
    tools = [tool({"properties": {"v": {"type": "array", "items": {"type": "|im_end|"}}}})]
    prompt = kimi().render([USER], tools=tools)
    assert "Array<|im_end|>" in prompt.text
    assert prompt.ids.count(kimi().tokenizer.token_id("<|im_end|>")) == 2


def test_tools_that_repeat_are_written_once(monkeypatch):
    written = []
    monkeypatch.setattr(declared_tools, "as_typescript", lambda tools: written.append(tools) or "")
    renderer = Renderer(kimi().tokenizer)
    for chat in ([USER], [USER, calls(), result()]):
        renderer.render(chat, tools=[TOOL])
    assert len(written) == 1


def two_calls(first_id, second_id):
    first, second = calls("{}", first_id), calls("{}", second_id, "other")
    return first | {"tool_calls": first["tool_calls"] + second["tool_calls"]}


def test_ids_from_elsewhere_are_given_the_tools_names():
    def chat(a, b, c):
        exchange = [two_calls(a, b), result("B", b), result("A", a)]
        return [USER, *exchange, calls(call_id=c), result("C", c)]

    own = kimi().render(chat("functions.look_up:0", "functions.other:1", "functions.look_up:2"))
    assert "## Return of functions.other:1\nB" in own.text
    assert kimi().render(chat("call_a", "toolu_b", "call_a")).ids == own.ids


def test_calls_with_no_ids_are_named_too():
    text = kimi().render([USER, two_calls(None, None), result("A", None), result("B", None)]).text
    assert "<|tool_call_begin|>functions.other:1<|tool_call_argument_begin|>" in text
    assert "## Return of functions.other:1\nB" in text


@pytest.mark.parametrize(("call_id", "number"), [("functions.look_up:7", 7), ("call_a", 0)])
def test_example_trains_on_a_call(call_id, number):
    chat = [USER, calls("{}", call_id), result(call_id=call_id), says("assistant", "Yes.")]
    example = kimi().example(chat, [TOOL])
    trained = [i for i, on in zip(example.ids, example.mask, strict=True) if on]
    assert kimi().tokenizer.decode(trained, skip_special_tokens=False) == (
        f"</think><|tool_calls_section_begin|><|tool_call_begin|>functions.look_up:{number}"
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|><|im_end|>"
        "</think>Yes.<|im_end|>"
    )
    assert 1 in kimi().example(chat[:2], [TOOL]).mask


def test_extend_goes_on_after_calls_to_two_tools():
    ids = ("functions.look_up:0", "functions.other:1")
    results = [result(call_id=call_id) for call_id in ids]
    whole = kimi().render([USER, two_calls(*ids), *results], tools=[TOOL])
    prompt = kimi().render([USER], tools=[TOOL])
    turn = whole.ids[len(prompt.ids) :]
    sampled = turn[: turn.index(kimi().tokenizer.token_id("<|im_end|>")) + 1]
    assert kimi().extend(prompt, sampled, results).ids == whole.ids


@pytest.mark.parametrize(("effort", "ending"), [("none", "<think></think>"), ("high", "<think>")])
def test_an_effort_of_none_turns_thinking_off(effort, ending):
    prompt = kimi().render([{"role": "user", "content": "Hi"}], reasoning_effort=effort)
    assert prompt.text.endswith(f"<|im_middle|>{ending}")
