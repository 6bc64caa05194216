"""The vendors' own clients, in a loop of two tool turns. All three protocols give one prompt."""

import openai
import pytest
from pydantic import TypeAdapter

from tests.api import agent
from tests.api.agent import ANSWER, ASK, CHAT_TOOL, MESSAGES_TOOL, RESPONSES_TOOL
from tests.engines.replay import event, events
from tests.support import load

BODIES = {
    "/v1/chat/completions": {"messages": [ASK], "tools": [CHAT_TOOL]},
    "/v1/responses": {"input": [ASK], "tools": [RESPONSES_TOOL]},
    "/v1/messages": {"messages": [ASK], "tools": [MESSAGES_TOOL], "max_tokens": 99},
}


@pytest.fixture
def vendor_types(anthropic):
    """For each route, the types of its whole answer and of its events."""
    chat, responses = openai.types.chat, openai.types.responses
    return {
        "/v1/chat/completions": (chat.ChatCompletion, chat.ChatCompletionChunk),
        "/v1/responses": (responses.Response, responses.ResponseStreamEvent),
        "/v1/messages": (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    }


def chat_loop(front, stream):
    messages = [{"role": "system", "content": "Be brief."}, ASK]
    options = {"model": "m", "messages": messages, "tools": [CHAT_TOOL]}
    for _ in range(3):
        if stream:
            with front.client.chat.completions.stream(**options) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = front.client.chat.completions.create(**options).choices[0].message
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls or ():
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "20 C"})
    return message.content


def responses_loop(front, stream):
    items = [ASK]
    options = {"model": "m", "instructions": "Be brief.", "input": items, "tools": [RESPONSES_TOOL]}
    for _ in range(3):
        count = front.client.responses.input_tokens.count(**options).input_tokens
        if stream:
            with front.client.responses.stream(**options) as events:
                response = events.get_final_response()
        else:
            response = front.client.responses.create(**options)
        assert response.usage.input_tokens == count == len(front.engine.bodies[-1]["prompt"])
        items += [item.model_dump(exclude_none=True) for item in response.output]
        for item in response.output:
            if item.type == "function_call":
                items.append(
                    {"type": "function_call_output", "call_id": item.call_id, "output": "20 C"}
                )
    return response.output_text


def messages_loop(front, stream):
    client, messages = front.anthropic_client, [ASK]
    options = {"model": "m", "system": "Be brief.", "messages": messages, "tools": [MESSAGES_TOOL]}
    for _ in range(3):
        count = client.messages.count_tokens(**options).input_tokens
        if stream:
            with client.messages.stream(max_tokens=999, **options) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(max_tokens=999, **options)
        assert message.usage.input_tokens == count == len(front.engine.bodies[-1]["prompt"])
        messages.append({"role": "assistant", "content": message.content})
        if message.stop_reason == "tool_use":
            result = {
                "type": "tool_result",
                "tool_use_id": message.content[-1].id,
                "content": "20 C",
            }
            messages.append({"role": "user", "content": [result]})
    return message.content[-1].text


LOOPS = [chat_loop, responses_loop, messages_loop]


@pytest.mark.parametrize("stream", [False, True])
def test_each_protocol_gives_the_same_prompts(front, stream):
    agent.play(front.engine)
    assert [loop(front, stream) for loop in LOOPS] == [ANSWER] * 3
    prompts = [body["prompt"] for body in front.engine.bodies]
    assert prompts[:3] == prompts[3:6] == prompts[6:]
    assert f"{agent.TURNS[0]}<|im_end|>" in agent.last_prompt(front.engine)


@pytest.mark.parametrize("path", BODIES)
def test_render_gives_the_prompt_that_generation_sends(front, path):
    agent.play(front.engine)
    front.server.post(path, json=BODIES[path])
    rendered = front.server.post(f"{path}/render", json=BODIES[path]).json()
    assert rendered["token_ids"] == front.engine.bodies[0]["prompt"]


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("is_cut", [False, True])
def test_every_answer_and_event_fits_the_vendors_types(front, vendor_types, path, is_cut):
    ids = load("qwen3").encode(agent.TURNS[0] + "<|im_end|>")
    front.engine.script = lambda body: events(ids[:-5], "length") if is_cut else events(ids)
    whole, streamed = map(TypeAdapter, vendor_types[path])
    whole.validate_json(front.server.post(path, json=BODIES[path]).content, strict=True)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    sent = agent.sent_events(front.server.post(path, json=BODIES[path] | options))
    assert len(sent) > 10
    for data in sent:
        if data.get("type") != "ping":
            streamed.validate_python(data)


def test_a_whole_chat_completion_has_the_fields_that_openai_requires(front):
    agent.play(front.engine)
    answer = front.server.post("/v1/chat/completions", json={"messages": [ASK]}).json()
    assert answer["choices"][0]["message"]["refusal"] is None
    assert answer["usage"]["completion_tokens_details"] == {"reasoning_tokens": 6}


def test_usage_has_reasoning_and_cached_tokens(front):
    ids = load("qwen3").encode("<think>a b</think>c<|im_end|>")
    usage = b'data: {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 4}}}\n\n'
    front.engine.script = lambda body: [*events(ids), usage]
    chat = front.chat([ASK]).usage
    assert chat.completion_tokens_details.reasoning_tokens == 4
    assert chat.prompt_tokens_details.cached_tokens == 4
    responses = front.client.responses.create(model="m", input=[ASK]).usage
    assert responses.output_tokens_details.reasoning_tokens == 4
    assert responses.input_tokens_details.cached_tokens == 4
    with front.anthropic_client.messages.stream(model="m", messages=[ASK], max_tokens=9) as stream:
        messages = stream.get_final_message().usage
    assert (messages.cache_read_input_tokens, messages.input_tokens) == (4, chat.prompt_tokens - 4)
    assert (messages.output_tokens, messages.output_tokens_details.thinking_tokens) == (6, 4)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("stream", [False, True])
def test_an_engine_that_fails_inside_a_call_makes_the_client_raise(front, anthropic, loop, stream):
    ids = load("qwen3").encode(agent.TURNS[0])[:-3]
    front.engine.script = lambda body: [*(event([i]) for i in ids), None]
    with pytest.raises((openai.APIError, anthropic.APIError), match="connection to vllm"):
        loop(front, stream)


@pytest.mark.parametrize("path", BODIES)
def test_a_prompt_that_is_too_long_is_worded_as_clients_expect(front, path):
    long = [{"role": "user", "content": "owl " * 9000}]
    response = front.server.post(path, json=BODIES[path] | {"messages": long, "input": long})
    assert response.status_code == 400
    message = response.json()["error"]["message"]
    assert "maximum context length is 8192" in message
    count = message.split("prompt is too long: ")[1].split()[0]
    assert f"{count} tokens > 8191 maximum" in message
    assert 9000 < int(count) < 9300
