"""What becomes of a field: the three protocols share their sampling, and nothing is lost unsaid."""

import pytest

from tests.api import agent
from tests.api.agent import ASK, MESSAGES_TOOL, RESPONSES_TOOL
from tests.support import load
from tokenlane.api.sampling import SamplingFields

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": [ASK], "max_tokens": 99},
    RESPONSES: {"input": [ASK], "max_output_tokens": 99},
    MESSAGES: {"messages": [ASK], "max_tokens": 99},
}
HEADER = "x-tokenlane-ignored-fields"
each_protocol = pytest.mark.parametrize("path", BODIES)


def post(front, path, suffix="", **fields):
    return front.server.post(path + suffix, json=BODIES[path] | fields)


def rendered(front, path, **fields):
    response = post(front, path, "/render", **fields)
    assert response.is_success, response.text
    return response.json()


def prompt(front, path, **fields):
    return load("qwen3").decode(rendered(front, path, **fields)["token_ids"])


def history(path, *messages):
    return {"input" if path == RESPONSES else "messages": list(messages)}


SAMPLING = {
    "temperature": 0.5,
    "top_p": 0.5,
    "top_k": 7,
    "min_p": 0.25,
    "seed": 7,
    "min_tokens": 2,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.25,
    "repetition_penalty": 1.5,
    "logit_bias": {"7": 1.0},
    "allowed_token_ids": [7],
    "bad_words": ["owl"],
    "stop": ["a"],
    "stop_token_ids": [9],
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "thinking_token_budget": 5,
    "ignore_eos": True,
    "structured_outputs": {"regex": "a"},
}


@each_protocol
def test_the_protocols_take_the_same_sampling_fields(front, path):
    result = rendered(front, path, **SAMPLING, priority=3)
    assert result["sampling_params"].items() >= SAMPLING.items()
    assert result["priority"] == 3


@each_protocol
def test_each_shared_field_can_be_null(front, path):
    nulls = dict.fromkeys([*SamplingFields.__struct_fields__, *SamplingFields.refused])
    params = rendered(front, path)["sampling_params"]
    assert rendered(front, path, **nulls)["sampling_params"] == params


@each_protocol
def test_a_reply_ends_at_a_stop_string_under_either_name(front, path):
    front.engine.says("One two three")
    for stops in ({"stop": "two"}, {"stop": "four", "stop_sequences": ["two"]}):
        assert '"One "' in post(front, path, **stops).text


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_ids_are_returned_whole_and_at_the_end_of_a_stream(front, path):
    ids = front.engine.says("One two")
    whole = post(front, path, return_token_ids=True).json()
    sent = agent.sent_events(post(front, path, return_token_ids=True, stream=True))
    for answer in (whole, sent[-1]["response"] if path == RESPONSES else sent[-2]):
        assert answer["token_ids"] == ids
        assert answer["prompt_token_ids"] == front.engine.bodies[-1]["prompt"]
    assert "token_ids" not in post(front, path).json()


@each_protocol
@pytest.mark.parametrize(
    ("name", "value", "usual"),
    [
        ("input_ids", [1], []),
        ("repetition_detection", {"max_pattern_size": 3}, {}),
        ("return_routed_experts", True, False),
        ("separate_reasoning", False, True),
    ],
)
def test_a_refusal_names_the_field_and_spares_its_usual_value(front, path, name, value, usual):
    front.engine.says("Yes")
    response = post(front, path, stream=True, **{name: value})
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(f"{name} is not supported")
    assert response.json().get("type") == ("error" if path == MESSAGES else None)
    assert not front.engine.bodies
    response = post(front, path, **{name: usual})
    assert (response.status_code, response.headers.get(HEADER)) == (200, None)


def test_render_passes_on_what_only_vllm_does_and_names_the_rest(front):
    detection = {"max_pattern_size": 3, "min_count": 2}
    fields = {"repetition_detection": detection, "vllm_xargs": {"a": 1}, "use_beam_search": True}
    response = post(front, CHAT, "/render", **fields, kv_transfer_params={"b": 2})
    params = response.json()["sampling_params"]
    assert (params["repetition_detection"], params["extra_args"]) == (detection, {"a": 1})
    assert response.json()["kv_transfer_params"] == {"b": 2}
    assert response.headers[HEADER] == "use_beam_search"


@each_protocol
@pytest.mark.parametrize("words", [1, 2000])
def test_unknown_fields_are_named_wherever_they_stand_and_when_cached(front, path, words):
    front.engine.says("Yes")
    text = "a " * words
    odd = {"role": "user", "content": [{"type": "text", "text": text, "size": 1}], "mood": 2}
    [key] = history(path)
    for options in ({"stream": True}, {}, {"suffix": "/render"}):
        response = post(front, path, **history(path, odd, ASK, odd), colour=None, **options)
        names = ["colour", f"{key}.content.size", f"{key}.mood"]
        assert (response.status_code, response.headers[HEADER].split(", ")) == (200, names)
    plain = {"role": "user", "content": text}
    assert prompt(front, path, **history(path, odd)) == prompt(front, path, **history(path, plain))
    assert HEADER not in post(front, path).headers


def test_unknown_fields_of_options_and_tools_are_named(front):
    fields = {"tools": [RESPONSES_TOOL | {"a": 1}], "text": {"format": {"type": "text", "b": 2}}}
    assert post(front, RESPONSES, "/render", **fields).headers[HEADER] == "text.format.b, tools.a"
    fields = {"tools": [MESSAGES_TOOL | {"a": 1}], "thinking": {"type": "disabled", "b": 2}}
    assert post(front, MESSAGES, "/count_tokens", **fields).headers[HEADER] == "thinking.b, tools.a"


@pytest.mark.parametrize("path", ["/tokenize", "/apply-template"])
def test_the_routes_that_only_render_a_chat_name_fields_too(front, path):
    response = front.server.post(path, json={"messages": [ASK | {"a": 1}], "b": 2})
    assert response.headers[HEADER] == "b, messages.a"


def test_a_messages_field_that_the_template_reads_is_not_named(smollm2_front):
    template = "{{ messages[0].mood }}{{ messages[0].prefix }}{{ messages[0].content }}"
    body = {"messages": [ASK | {"mood": "Glad", "prefix": True}], "chat_template": template}
    response = smollm2_front.server.post("/apply-template", json=body)
    assert response.json()["prompt"].startswith("GladTrue")
    assert HEADER not in response.headers


def test_the_header_is_text_and_is_bounded(front):
    odd = {"a\r\nset-cookie: b": 1, "é, c": 2, "": 3}
    value = post(front, CHAT, "/render", **odd).headers[HEADER]
    assert value == 'a%0D%0Aset-cookie%3A%20b, %C3%A9%2C%20c, ""'
    many = {f"{number}{'🦉' * 500}": 1 for number in range(200)}
    messages = [ASK | {f"field_{number}": 1} for number in range(200)]
    for fields in (many, {"messages": messages}):
        [value] = post(front, CHAT, "/render", **fields).headers.get_list(HEADER)
        assert 1000 < len(value) <= 1024


def test_a_wrong_value_is_still_an_error_beside_an_unknown_field(front):
    error = post(front, CHAT, colour=1, temperature="hot").json()["error"]
    assert error["param"] == "body.temperature"


@pytest.mark.parametrize(
    "fields", [{"thinking": {"type": "disabled"}}, {"reasoning": {"effort": "none"}}]
)
def test_a_chat_turns_reasoning_off_as_on_sglang(front, fields):
    assert prompt(front, CHAT, **fields).endswith("</think>\n\n")


def test_a_namespace_is_described_once_even_if_its_first_tool_is_not_allowed(front):
    members = [RESPONSES_TOOL, RESPONSES_TOOL | {"name": "tide"}]
    tools = [{"type": "namespace", "name": "met", "description": "Of Norway.", "tools": members}]
    tide = {"type": "function", "namespace": "met", "name": "tide"}
    for choice in ("auto", {"type": "allowed_tools", "tools": [tide]}):
        assert prompt(front, RESPONSES, tools=tools, tool_choice=choice).count("Of Norway.") == 1


@pytest.mark.parametrize(("limit", "ending"), [(3, "<think>\nOne"), (8, "</think>\n\nThree")])
def test_a_response_that_was_cut_is_continued(front, limit, ending):
    front.engine.says(agent.thinks("One two.") + "Three four five")
    output = post(front, RESPONSES, max_output_tokens=limit).json()["output"]
    assert prompt(front, RESPONSES, input=[ASK, *output]).endswith(ending)
    done = [item | {"status": "completed"} for item in output]
    assert prompt(front, RESPONSES, input=[ASK, *done]).endswith("<|im_start|>assistant\n")


def test_a_call_that_was_cut_is_refused_only_as_the_last_item(front):
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"a'}
    call["status"] = "incomplete"
    assert post(front, RESPONSES, "/render", input=[ASK, call]).status_code == 400
    assert post(front, RESPONSES, "/render", input=[ASK, call, ASK]).status_code == 200


@pytest.mark.parametrize("is_stream", [False, True])
def test_omitted_thinking_is_not_shown_and_still_comes_back(front, is_stream):
    agent.play(front.engine)
    options = BODIES[MESSAGES] | {"model": "m", "tools": [MESSAGES_TOOL]}
    options["thinking"] = {"type": "adaptive", "display": "omitted"}
    if is_stream:
        with front.anthropic_client.messages.stream(**options) as stream:
            message = stream.get_final_message()
    else:
        message = front.anthropic_client.messages.create(**options)
    assert (message.content[0].type, message.content[0].thinking) == ("thinking", "")
    content = [block.model_dump(exclude_none=True) for block in message.content]
    result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": "Cold"}
    messages = [ASK, {"role": "assistant", "content": content}]
    messages.append({"role": "user", "content": [result]})
    assert agent.TURNS[0] in prompt(front, MESSAGES, messages=messages)


def test_a_temporary_system_message_goes_with_the_next_users_message(front):
    messages = [ASK, {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]
    assert "Hurry." in prompt(front, MESSAGES, messages=messages)
    messages += [{"role": "assistant", "content": "Oslo."}, ASK]
    assert "Hurry." not in prompt(front, MESSAGES, messages=messages)


def test_the_last_effort_in_a_history_holds(front):
    def effort(level):
        return {"role": "system", "output_config": {"effort": level}}

    messages = [effort("high"), ASK, effort("none")]
    text = prompt(front, MESSAGES, messages=messages, output_config={"effort": "low"})
    assert text == prompt(front, MESSAGES, output_config={"effort": "none"})


def test_thinking_between_tools_is_off_at_the_start(front):
    assert prompt(front, MESSAGES, thinking={"type": "between_tools"}).endswith("</think>\n\n")


@pytest.mark.parametrize(("turns", "kept"), [(0, ""), (1, "CD"), (2, "ABCD"), (3, "ABCD")])
def test_thinking_is_cleared_from_all_but_the_last_turns(accounted, turns, kept):
    def step(name):
        thought = {"type": "thinking", "thinking": f"Thought {name}"}
        use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a"}
        return {"role": "assistant", "content": [thought, use]}, ASK | {"content": [result]}

    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": turns}}
    messages = [ASK, *step("A"), *step("B"), ASK, *step("C"), *step("D")]
    text = prompt(accounted, MESSAGES, messages=messages, context_management={"edits": [edit]})
    assert "".join(name for name in "ABCD" if f"Thought {name}" in text) == kept
