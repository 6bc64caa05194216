import json

import pytest

from tests.api import agent
from tests.api.agent import ASK, MESSAGES_TOOL
from tests.engines.replay import events
from tests.support import load


def create(front, **options):
    return front.anthropic_client.messages.create(
        **{"model": "m", "max_tokens": 99, "messages": [ASK]} | options
    )


def prompt(front, **body):
    response = front.server.post("/v1/messages/render?beta=true", json={"messages": [ASK]} | body)
    return load("qwen3").decode(response.json()["token_ids"])


def test_the_stream_has_anthropics_events_in_order(front):
    agent.play(front.engine)
    body = {"messages": [ASK], "tools": [MESSAGES_TOOL], "max_tokens": 99, "stream": True}
    sent = agent.sent_events(front.server.post("/v1/messages", json=body))
    kinds = [(data["type"], data.get("index"), data.get("delta", {}).get("type")) for data in sent]
    assert list(dict.fromkeys(kinds)) == [
        ("message_start", None, None),
        ("ping", None, None),
        ("content_block_start", 0, None),
        ("content_block_delta", 0, "thinking_delta"),
        ("content_block_delta", 0, "signature_delta"),
        ("content_block_stop", 0, None),
        ("content_block_start", 1, None),
        ("content_block_delta", 1, "text_delta"),
        ("content_block_stop", 1, None),
        ("content_block_start", 2, None),
        ("content_block_delta", 2, "input_json_delta"),
        ("content_block_stop", 2, None),
        ("message_delta", None, None),
        ("message_stop", None, None),
    ]


def test_the_list_of_models_fits_anthropics_types(front, anthropic):
    page = front.anthropic_client.models.list()
    assert (page.has_more, page.first_id, page.last_id) == (False, "m", "m")
    [listed] = page
    for card in (listed, front.anthropic_client.models.retrieve("m")):
        checked = anthropic.types.ModelInfo.model_validate(card.to_dict())
        assert (checked.id, checked.display_name, checked.max_input_tokens) == ("m", "m", 8192)
    assert "display_name" not in front.server.get("/v1/models/m").json()


def test_each_ending_has_its_stop_reason(front):
    front.engine.says("One two three")
    assert create(front).stop_reason == "end_turn"
    assert create(front, max_tokens=1).stop_reason == "max_tokens"
    stopped = create(front, stop_sequences=["two"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "two")
    assert stopped.content[0].text == "One "
    front.engine.says(" a" * 400)
    long = [{"role": "user", "content": " a" * 8000}]
    assert (
        create(front, messages=long, max_tokens=9000).stop_reason == "model_context_window_exceeded"
    )


def test_arguments_that_were_cut_are_kept_where_a_client_sees_it(front):
    front.engine.says('<tool_call>\n{"name": "weather", "arguments": {"city": "Os', end=False)
    message = create(front, tools=[MESSAGES_TOOL])
    assert message.stop_reason == "max_tokens"
    assert message.content[0].input == {"INVALID_JSON": '{"city": "Os'}


def test_the_billing_line_does_not_reach_the_prompt(front):
    def system(number):
        line = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={number};"}
        return [line, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]

    plain = prompt(front, system="Be brief.")
    assert prompt(front, system=system(1)) == prompt(front, system=system(2)) == plain
    assert prompt(front, system="x-anthropic-billing-header: cch=3;\nBe brief.") == plain


def test_a_system_message_stays_in_its_place(front):
    text = prompt(front, messages=[ASK, {"role": "system", "content": "9 tokens left"}])
    assert text.index("Oslo") < text.index("9 tokens left")


def test_results_with_errors_and_blocks_come_before_the_users_text(front):
    uses = [{"type": "tool_use", "id": i, "name": "weather", "input": {}} for i in "ab"]
    blocks = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    results = [
        {"type": "text", "text": "Go on."},
        {"type": "tool_result", "tool_use_id": "a", "content": "No city", "is_error": True},
        {"type": "tool_result", "tool_use_id": "b", "content": blocks},
    ]
    messages = [ASK, {"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    text = prompt(front, messages=messages, tools=[MESSAGES_TOOL])
    assert text.index("\nError: No city\n") < text.index("\none\ntwo\n") < text.index("Go on.")


def test_a_last_assistant_message_is_continued(front):
    assert prompt(front, messages=[ASK, {"role": "assistant", "content": "It is"}]).endswith(
        "It is"
    )


def test_thinking_can_be_turned_off(front):
    assert prompt(front, thinking={"type": "disabled"}).endswith("</think>\n\n")
    assert prompt(front, thinking={"type": "adaptive"}).endswith("assistant\n")


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_forced_tool_is_under_a_grammar(front, choice):
    front.engine.says(agent.call("weather", city="Oslo"))
    message = create(
        front, tools=[MESSAGES_TOOL], tool_choice=choice, thinking={"type": "disabled"}
    )
    assert message.content[0].input == {"city": "Oslo"}
    assert "weather" in json.dumps(front.engine.bodies[-1]["structured_outputs"])


def test_one_call_ends_the_reply_if_parallel_use_is_off(front):
    front.engine.says("\n".join([agent.call("weather", city="Oslo")] * 2))
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(create(front, tools=[MESSAGES_TOOL]).content) == 2
    assert len(create(front, tools=[MESSAGES_TOOL], tool_choice=choice).content) == 1
    assert (
        create(front, tools=[MESSAGES_TOOL], tool_choice={"type": "none"}).content[0].type == "text"
    )


def test_structured_output_is_under_its_schema(front):
    front.engine.script = lambda body: events(load("qwen3").encode('{"city": "Oslo"}<|im_end|>'))
    config = {"format": {"type": "json_schema", "schema": agent.SCHEMA}}
    assert create(front, output_config=config).content[0].text == '{"city": "Oslo"}'
    assert front.engine.bodies[-1]["structured_outputs"]["json"] == agent.SCHEMA


def test_anthropics_own_tools_are_left_out_and_named(front):
    body = {"messages": [ASK], "tools": [{"type": "web_search_20250305", "name": "web\r\nsearch"}]}
    response = front.server.post("/v1/messages/render", json=body)
    assert response.headers["x-tokenlane-ignored-tools"] == "web%0D%0Asearch"
    assert prompt(front, tools=body["tools"]) == prompt(front)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": []}, "at least one"),
        ({"messages": [ASK, {"role": "user", "content": [{"type": "audio"}]}]}, r"messages\[1\]"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tools": [MESSAGES_TOOL], "tool_choice": {"type": "tool", "name": "g"}}, "not in tools"),
        ({"max_tokens": -1}, "max_tokens"),
    ],
)
def test_a_bad_request_gets_anthropics_error(front, anthropic, options, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as raised:
        create(front, **options)
    assert anthropic.types.ErrorResponse(**raised.value.body).error.type == "invalid_request_error"


def test_a_busy_engine_is_overloaded(front, anthropic):
    front.engine.script = lambda body: [503, b"Full"]
    with pytest.raises(anthropic.APIStatusError) as raised:
        create(front)
    assert (raised.value.status_code, raised.value.body["error"]["type"]) == (
        529,
        "overloaded_error",
    )


@pytest.mark.parametrize("arguments", ['{"city": "Oslo", "unit": "cel', "[1]}\n</tool_call>"])
def test_a_broken_call_is_marked_alike_whole_and_streamed(front, arguments):
    front.engine.says('<tool_call>\n{"name": "weather", "arguments": ' + arguments)
    options = {"model": "m", "max_tokens": 99, "messages": [ASK], "tools": [MESSAGES_TOOL]}
    with front.anthropic_client.messages.stream(**options) as stream:
        streamed = stream.get_final_message().content[-1].input
    assert streamed == create(front, **options).content[-1].input
    assert list(streamed) == ["INVALID_JSON"]


def test_a_prefill_cannot_have_an_output_format(front, anthropic):
    wanted = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    prefill = {"role": "assistant", "content": '{"a": "'}
    with pytest.raises(anthropic.BadRequestError, match="from the reply's start"):
        create(front, messages=[ASK, prefill], output_config=wanted)


def test_a_documents_title_and_context_reach_the_prompt(front):
    source = {"type": "text", "media_type": "text/plain", "data": "Rain."}
    document = {"type": "document", "source": source, "title": "Oslo", "context": "Today"}
    text = prompt(front, messages=[{"role": "user", "content": [document]}])
    assert "Oslo\n\nToday\n\nRain." in text


def test_errors_advise_only_what_this_protocol_has(front, anthropic):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    with pytest.raises(anthropic.BadRequestError, match="End with a user"):
        create(front, messages=[ASK, {"role": "assistant", "content": [use]}])
    with pytest.raises(anthropic.BadRequestError, match="or drop older turns"):
        create(front, messages=[{"role": "user", "content": "a " * 9000}])
