"""Render, generation and derender read one request in one way."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engines.replay import event
from tests.engines.serving import QUESTION, replayed
from tests.support import load

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
FIND = {
    "type": "function",
    "function": {
        "name": "find",
        "parameters": {"type": "object", "properties": {"q": {"type": "string"}}},
    },
}
CALL = '{"name": "find", "arguments": {"q": "owl"}}'
# A template of our own in Qwen's markers, so that this needs none of the public data.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
PIECES = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    CALL,
    f"[{CALL}]",
    "🦉",
    " END",
    "\n",
]
SOUND = {
    "tool_choice": ["auto", "none"],
    "parallel_tool_calls": [False],
    "include_reasoning": [False],
    "stop": ["END", ["owl", "\n"]],
    "stop_token_ids": [[198]],
    "include_stop_str_in_output": [True],
    "skip_special_tokens": [False],
    "min_tokens": [3],
    "max_tokens": [5, 40],
    "n": [2],
    "return_token_ids": [True],
    "truncate_prompt_tokens": [6],
    "temperature": [0.3],
    "echo": [False],
}
BAD = [
    ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
    ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
    ({"structured_outputs": {"choice": []}}, "structured_outputs"),
    ({"guided_json": {"type": 1}}, "guided_json"),
    ({"logit_bias": {"49152": 1}}, "logit_bias"),
    ({"allowed_token_ids": []}, "allowed_token_ids"),
    ({"allowed_token_ids": [49152]}, "allowed_token_ids"),
    ({"stop_token_ids": [49152]}, "stop_token_ids"),
    ({"stop": [""]}, "stop"),
    ({"bad_words": [""]}, "bad_words"),
    ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
    ({"max_tokens": 8192}, "max_tokens"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
    ({"model": "other"}, "model"),
]


@pytest.fixture(scope="module")
def front():
    with replayed("smollm2", "--chat-template", TEMPLATE, "--reply-format", "hermes") as running:
        yield running


@pytest.fixture(scope="module")
def without_format():
    with replayed("smollm2", "--chat-template", TEMPLATE) as running:
        yield running


def derender(front, path, body, ids, reason):
    choices = [
        {"index": index, "token_ids": ids, "finish_reason": reason}
        for index in range(body.get("n", 1))
    ]
    if path == CHAT:
        fields = {"generate_response": {"choices": choices}, "chat_request": body}
    else:
        fields = {"generate_responses": [{"choices": choices}], "completion_request": body}
    return front.server.post(f"{path}/derender", json=fields)


def comparable(answer):
    """Call ids are random, and only generation repeats the prompt."""
    for choice in answer["choices"]:
        choice.pop("prompt_token_ids", None)
        for call in choice.get("message", {}).get("tool_calls", ()):
            del call["id"]
    return answer["choices"], answer["usage"]["prompt_tokens"]


def assert_all_agree(front, path, body, text):
    """The engine says `text`. Gives what render and generation answered."""
    said = load("smollm2").encode(f"{text}<|im_end|>")
    rendered = front.server.post(f"{path}/render", json=body).json()
    rendered = rendered if path == CHAT else rendered[0]
    params = rendered["sampling_params"]
    ids = said[: params["max_tokens"]]
    reason = "stop" if ids == said else "length"
    front.engine.script = lambda body: [event(ids, reason)]
    generated = front.server.post(path, json=body).json()
    sent = front.engine.bodies[-1]
    sent.get("structured_outputs", {}).pop("disable_any_whitespace", None)
    assert sent["prompt"] == rendered["token_ids"]
    for name in ("max_tokens", "temperature", "structured_outputs"):
        assert sent.get(name) == params.get(name)
    assert comparable(derender(front, path, body, ids, reason).json()) == comparable(generated)
    return rendered, generated


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_render_then_derender_gives_what_generation_gives(front, path):
    options = {name: st.sampled_from(values) for name, values in SOUND.items()}

    @settings(max_examples=50)
    @given(st.fixed_dictionaries({}, optional=options), st.lists(st.sampled_from(PIECES)))
    def check(fields, pieces):
        body = {"messages": QUESTION, "tools": [FIND]} if path == CHAT else {"prompt": "Once"}
        assert_all_agree(front, path, body | fields, "".join(pieces))

    check()


@pytest.mark.extended
@pytest.mark.parametrize("tool_choice", ["required", FIND])
@pytest.mark.parametrize("is_list", [False, True])
def test_every_route_takes_a_forced_call_in_the_one_form(request, front, tool_choice, is_list):
    parameters = {"properties": {"q": {"type": "string"}}, "required": ["q"]}
    tools = [{"type": "function", "function": {"name": "find", "parameters": parameters}}]
    body = {"messages": QUESTION, "tools": tools, "tool_choice": tool_choice}
    text = f"<tool_call>\n{CALL}\n</tool_call>"
    if is_list:
        front = request.getfixturevalue("without_format")
        text = f"[{CALL}]"
    rendered, generated = assert_all_agree(front, CHAT, body, text)
    [call] = generated["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "find", "arguments": '{"q": "owl"}'}
    [(kind, grammar)] = rendered["sampling_params"]["structured_outputs"].items()
    assert (kind, "find" in json.dumps(grammar)) == ("json" if is_list else "structural_tag", True)


def test_derender_gives_no_misfit_as_a_success(front):
    schema = {"type": "array", "uniqueItems": True}
    body = {"messages": QUESTION, "structured_outputs": {"json": schema}}
    for text, reason, status in [
        ("[1, 2]", "stop", 200),
        ("[1, 1]", "stop", 502),
        ("[1", "length", 200),
    ]:
        ids = load("smollm2").encode(text)
        assert derender(front, CHAT, body, ids, reason).status_code == status


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [("json", {"type": "integer"}, "7"), ("regex", "a+", "aa"), ("choice", ["a", "b"], "b")],
)
def test_the_guided_fields_are_honoured_on_every_route(front, name, value, text):
    rendered, _ = assert_all_agree(front, TEXT, {"prompt": "a", f"guided_{name}": value}, text)
    assert rendered["sampling_params"]["structured_outputs"] == {name: value}


@pytest.mark.parametrize("path", [CHAT, TEXT])
@pytest.mark.parametrize(("fields", "param"), BAD)
def test_all_three_refuse_the_same_bad_values(front, path, fields, param):
    body = {"messages": QUESTION, "prompt": "a"} | fields
    generated = front.server.post(path, json=body)
    assert generated.json()["error"]["param"] == param
    assert front.server.post(f"{path}/render", json=body).json() == generated.json()
    assert derender(front, path, body, [5], "stop").json() == generated.json()


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"structural_tag": "{}"}},
        {"structured_outputs": {"regex": r"(a)\1"}},
        {"structured_outputs": {"json_object": True, "disable_any_whitespace": True}},
        {"structured_outputs": {"json_object": True}, "ignore_eos": True},
        {"structured_outputs": {"choice": ["a"]}, "tools": [FIND]},
        {"kv_transfer_params": {"do_remote_decode": True}},
    ],
)
def test_what_only_we_cannot_honour_is_passed_on_by_render(front, fields):
    body = {"messages": QUESTION} | fields
    assert front.server.post(CHAT, json=body).status_code == 400
    rendered = front.server.post(f"{CHAT}/render", json=body).json()
    assert rendered["sampling_params"].get("structured_outputs") == fields.get("structured_outputs")
    assert rendered["kv_transfer_params"] == fields.get("kv_transfer_params")
    assert derender(front, CHAT, body, [5], "length").status_code == 200
