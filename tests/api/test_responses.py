import json

import openai
import pytest
from pydantic import BaseModel, TypeAdapter

from tests.api import agent
from tests.api.agent import ASK, RESPONSES_TOOL
from tests.engines.replay import event
from tests.support import load

PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.*/s'},
}
NAMESPACE = {"type": "namespace", "name": "mcp__met", "description": "", "tools": [RESPONSES_TOOL]}


def create(front, **options):
    return front.client.responses.create(**{"model": "m", "input": [ASK]} | options)


def prompt(front, **body):
    response = front.server.post("/v1/responses/render", json={"input": [ASK]} | body)
    return load("qwen3").decode(response.json()["token_ids"])


def streamed(front, **body):
    body = {"input": [ASK], "stream": True} | body
    sent = agent.sent_events(front.server.post("/v1/responses", json=body))
    for data in sent:
        TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python(data)
    assert [data["sequence_number"] for data in sent] == list(range(len(sent)))
    return sent


def test_the_stream_has_every_event_in_order(front):
    agent.play(front.engine)
    sent = streamed(front, tools=[RESPONSES_TOOL])
    kinds = dict.fromkeys((data.get("output_index"), data["type"][9:]) for data in sent)
    assert [kind for _, kind in kinds] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta"),
        *("function_call_arguments.done", "output_item.done"),
        "completed",
    ]
    done = [data["item"] for data in sent if data["type"] == "response.output_item.done"]
    assert done == sent[-1]["response"]["output"]


def test_a_cut_reply_is_incomplete_in_its_last_item(front):
    front.engine.says(agent.thinks("Hm.") + "One two three")
    response = create(front, max_output_tokens=8)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert response.output[-1].status == "incomplete"
    assert streamed(front, max_output_tokens=8)[-1]["type"] == "response.incomplete"


def test_a_failure_closes_no_item(front):
    front.engine.script = lambda body: [event([785]), None]
    *_, delta, error, failed = streamed(front)
    assert (delta["delta"], error["type"]) == ("The", "error")
    assert failed["response"]["status"] == "failed"


def test_a_custom_tool_takes_and_gives_free_text(front):
    patch = '*** Begin\n+ "a"'
    front.engine.says(agent.call("apply_patch", input=patch))
    [item] = create(front, tools=[PATCH]).output
    assert (item.type, item.name, item.input) == ("custom_tool_call", "apply_patch", patch)
    assert "*** Begin" in agent.last_prompt(front.engine)
    assert [data["delta"] for data in streamed(front, tools=[PATCH]) if "delta" in data] == [patch]
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Done"}
    history = [ASK, item.model_dump(exclude_none=True), result]
    assert agent.call("apply_patch", input=patch) in prompt(front, input=history, tools=[PATCH])


def test_a_namespace_is_flattened_and_given_back(front):
    front.engine.says(agent.call("mcp__met__weather", city="Oslo"))
    [item] = create(front, tools=[NAMESPACE]).output
    assert (item.namespace, item.name) == ("mcp__met", "weather")
    history = [ASK, item.model_dump(exclude_none=True)]
    assert prompt(front, input=history, tools=[NAMESPACE]).count('"mcp__met__weather"') == 2


def test_a_hosted_tool_is_left_out_and_named_unless_it_is_forced(front):
    front.engine.says("Hi")
    tools = [{"type": "web_search"}, RESPONSES_TOOL]
    response = front.server.post(
        "/v1/responses", json={"input": "a", "tools": tools, "stream": True}
    )
    assert response.headers["x-tokenlane-ignored-tools"] == "web_search"
    assert prompt(front, tools=tools) == prompt(front, tools=[RESPONSES_TOOL])
    with pytest.raises(openai.BadRequestError, match="runs no tools"):
        create(front, tools=tools, tool_choice={"type": "web_search"})


def test_allowed_tools_leave_the_prompt_alone(front):
    choice = {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "function", "name": "weather"}],
    }
    offered = prompt(front, tools=[PATCH, RESPONSES_TOOL], tool_choice=choice)
    assert offered == prompt(front, tools=[PATCH, RESPONSES_TOOL])


def test_reasoning_comes_back_in_whichever_field_a_client_keeps(front):
    agent.play(front.engine)
    output = create(front, tools=[RESPONSES_TOOL], include=["reasoning.encrypted_content"]).output
    reasoning, *rest = (item.model_dump(exclude_none=True) for item in output)
    summary = [{"type": "summary_text", "text": "First Oslo."}]
    for kept in (
        {"content": None},
        {"encrypted_content": None},
        {"content": None, "encrypted_content": "gAAA", "summary": summary},
    ):
        assert agent.TURNS[0] in prompt(front, input=[ASK, reasoning | kept, *rest])


def test_the_effort_reaches_the_template(front):
    assert prompt(front, reasoning={"effort": "none"}).endswith("</think>\n\n")


def test_a_text_format_is_parsed_by_the_client(front):
    class Place(BaseModel):
        city: str

    front.engine.says('{"city": "Oslo"}')
    response = front.client.responses.parse(model="m", input="a", text_format=Place)
    assert response.output_parsed == Place(city="Oslo")
    assert "city" in json.dumps(front.engine.bodies[-1]["structured_outputs"])


def test_logprobs_go_with_the_text(front):
    scores = {"token_logprobs": [-1], "top_logprobs": [{"token_id:785": -1}]}
    front.engine.script = lambda body: [event([785], "length", logprobs=scores)]
    [entry] = create(front, top_logprobs=1).output[0].content[0].logprobs
    assert (entry.token, entry.logprob, entry.top_logprobs[0].token) == ("The", -1, "The")
    [delta] = [data for data in streamed(front, top_logprobs=1) if "delta" in data]
    assert delta["logprobs"][0]["token"] == "The"


def test_a_step_that_spans_two_blocks_gives_the_answer_only_its_own_logprobs(front):
    ids = front.engine.says("<think>\nHm.\n</think>\n\nThe sky is blue.")
    scores = {"token_logprobs": [-1] * len(ids), "top_logprobs": [{}] * len(ids)}
    front.engine.script = lambda body: [event(ids, "stop", logprobs=scores)]
    entries = create(front, top_logprobs=1).output[1].content[0].logprobs
    assert "".join(entry.token for entry in entries).endswith("The sky is blue.")
    assert "Hm" not in [entry.token for entry in entries]


def test_truncation_drops_whole_turns_and_is_counted(front):
    front.engine.says("Hi")
    old = [{"role": "user", "content": "owl " * 9000}, {"role": "assistant", "content": "Yes."}]
    options = {"model": "m", "instructions": "Be brief.", "input": [*old, ASK]}
    with pytest.raises(openai.BadRequestError) as raised:
        create(front, **options)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")
    count = front.client.responses.input_tokens.count(truncation="auto", **options).input_tokens
    assert create(front, truncation="auto", **options).usage.input_tokens == count
    assert agent.last_prompt(front.engine) == prompt(front, instructions="Be brief.")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"previous_response_id": "resp_1"}, "Send the whole conversation"),
        ({"background": True}, "wait for the answer"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "Send the item"),
        ({"input": [{"id": "msg_1"}]}, "Send the item"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]},
            "input_text",
        ),
        ({"input": []}, "at least one item"),
        ({"tools": [RESPONSES_TOOL] * 2}, "a name of its own"),
    ],
)
def test_what_cannot_work_says_what_to_send(front, options, advice):
    with pytest.raises(openai.BadRequestError, match=advice):
        create(front, **options)


def test_truncation_takes_a_limit_beyond_the_context(front):
    turns = [{"role": role, "content": "a " * 1000} for role in ("user", "assistant") * 5]
    body = {"input": turns[:-1], "max_output_tokens": 10**6}
    refusal = front.server.post("/v1/responses/render", json=body).json()
    assert 'set truncation to "auto"' in refusal["error"]["message"]
    rendered = front.server.post("/v1/responses/render", json=body | {"truncation": "auto"})
    assert 3000 < len(rendered.json()["token_ids"]) <= 4096


def test_an_allowed_tool_must_be_offered(front):
    choice = {"type": "allowed_tools", "tools": [{"type": "function", "name": "b"}]}
    body = {"input": "Hi", "tools": [{"type": "function", "name": "a"}], "tool_choice": choice}
    assert "allows 'b'" in front.server.post("/v1/responses", json=body).json()["error"]["message"]


def test_a_repeated_request_id_repeats_no_items_id(front):
    front.engine.says("Yes")
    options = {"json": {"input": "Hi"}, "headers": {"x-request-id": "same"}}
    first, second = (front.server.post("/v1/responses", **options).json() for _ in range(2))
    assert first["output"][0]["id"] != second["output"][0]["id"]
