"""The OpenAI routes, over an engine that replays ids."""

import json

import openai
import pytest

from tests.engines.replay import event, events
from tests.engines.serving import QUESTION, replayed
from tests.support import folder, load

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"$ref": "#/$defs/City"}},
            "required": ["city"],
            "$defs": {"City": {"enum": ["Oslo", "Lima"]}},
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture
def front(smollm2_front):
    return smollm2_front


def test_a_chat_has_its_text_ids_and_usage(front):
    ids = front.engine.says("It is Paris.")
    before = front.server.metric("tokenlane_generated_tokens_total")
    reply = front.chat(return_token_ids=True, temperature=0.5, top_k=-1, seed=3)
    [choice], [sent] = reply.choices, front.engine.bodies
    assert (choice.message.content, choice.finish_reason) == ("It is Paris.", "stop")
    assert (choice.token_ids, reply.prompt_token_ids) == (ids, sent["prompt"])
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (37, len(ids))
    assert (
        sent["prompt"]
        == front.server.post("/tokenize", json={"messages": QUESTION}).json()["tokens"]
    )
    assert (sent["temperature"], sent["top_k"], sent["seed"]) == (0.5, 0, 3)
    assert sent["max_tokens"] == 8192 - 37
    assert front.server.metric("tokenlane_generated_tokens_total") == before + len(ids)


def test_a_stream_of_n_choices_ends_each_once_and_then_gives_usage(front):
    ids = front.engine.says("你好 🦉 owl")
    *chunks, last = front.chat(stream=True, n=3, seed=1, stream_options={"include_usage": True})
    for index in range(3):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(choice.delta.content or "" for choice in own) == "你好 🦉 owl"
        assert [choice.delta.role for choice in own] == ["assistant", *[None] * (len(own) - 1)]
        assert [choice.finish_reason for choice in own] == [*[None] * (len(own) - 1), "stop"]
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"}
    assert (last.choices, last.usage.total_tokens) == ([], 37 + 3 * len(ids))
    assert len({body["seed"] for body in front.engine.bodies}) == 3


def test_each_prompt_of_a_completion_has_n_choices_in_order(front):
    front.engine.script = lambda body: events(body["prompt"], "length")
    reply = front.complete(["red", [4461]], n=2, echo=True)
    assert [choice.text for choice in reply.choices] == ["redred"] * 2 + [" blue blue"] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 4)
    chunks = front.complete("red fox", stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "red foxred fox"


def test_max_tokens_holds_even_if_the_engine_goes_on(front):
    front.engine.script = lambda body: [event(load("smollm2").encode("a b c d"), "stop")]
    [choice] = front.complete("x", max_tokens=2).choices
    assert (choice.text, choice.finish_reason) == ("a b", "length")


def test_logprobs_carry_true_bytes_in_order_of_rank(front):
    def scored(token_id, reason=None):
        top = {"token_id:4461": -2.0, f"token_id:{token_id}": -3.0, "token_id:504": -1.0}
        return event([token_id], reason, logprobs={"token_logprobs": [-3], "top_logprobs": [top]})

    front.engine.script = lambda body: [scored(18645), scored(250, "length")]
    content = front.chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert bytes(content[0].bytes + content[1].bytes).decode() == "你"
    assert [(top.token, top.logprob) for top in content[0].top_logprobs] == [
        ("The", -1),
        (" blue", -2),
    ]
    chunks = [chunk.choices[0].logprobs for chunk in front.complete("x", True, logprobs=1)]
    assert [(c.text_offset, c.token_logprobs) for c in chunks] == [([0], [-3]), ([1], [-3])]
    front.engine.script = lambda body: [scored(18645), scored(250), scored(504, "length")]
    logprobs = front.complete("x", logprobs=1).choices[0].logprobs
    assert logprobs.tokens == [r"bytes:\xe4\xbd", r"bytes:\xa0", "The"]
    assert logprobs.text_offset == [0, 1, 1]


def test_reasoning_and_calls_are_parsed_whole_and_streamed(qwen3_front):
    call = f"<tool_call>\n{CALL}\n</tool_call>"
    qwen3_front.engine.says(f"<think>\nHm.\n</think>\n\n{call}\n{call}")
    [choice] = qwen3_front.chat(tools=[WEATHER]).choices
    assert (choice.message.reasoning, choice.finish_reason) == ("Hm.", "tool_calls")
    assert len(choice.message.tool_calls) == 2
    options = {"messages": QUESTION, "tools": [WEATHER], "parallel_tool_calls": False}
    with qwen3_front.client.chat.completions.stream(model="", **options) as stream:
        [only] = stream.get_final_completion().choices[0].message.tool_calls
    assert (only.function.name, only.function.arguments) == ("weather", '{"city": "Oslo"}')
    assert CALL in qwen3_front.content(tools=[WEATHER], tool_choice="none")


def test_a_forced_call_may_follow_reasoning(qwen3_front):
    def script(body):
        call = f"<tool_call>{CALL}</tool_call><|im_end|>"
        text = call if "structured_outputs" in body else "<think>Hm.</think>No."
        return events(load("qwen3").encode(text))

    qwen3_front.engine.script = script
    message = qwen3_front.chat(tools=[WEATHER], tool_choice="required").choices[0].message
    assert (message.reasoning, message.content) == ("Hm.", None)
    assert message.tool_calls[0].function.name == "weather"


def test_tools_beside_a_response_format_allow_either(qwen3_front):
    options = {"tools": [WEATHER], "response_format": {"type": "json_object"}, **NO_THINKING}
    qwen3_front.engine.says('{"name": "Oslo"}')
    assert qwen3_front.content(**options) == '{"name": "Oslo"}'
    qwen3_front.engine.says(f"<tool_call>\n{CALL}\n</tool_call>")
    assert qwen3_front.chat(**options).choices[0].finish_reason == "tool_calls"


def test_a_schema_beside_tools_may_refer_to_its_object(qwen3_front):
    def ask(definition):
        schema = {"$ref": "#/$defs/Node", "$defs": {"Node": definition}}
        options = {"structured_outputs": {"json": json.dumps(schema)}, **NO_THINKING}
        return qwen3_front.content(tools=[WEATHER], **options)

    qwen3_front.engine.says("{}")
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    assert ask(node) == "{}"
    qwen3_front.engine.says('{"next": 1}')
    with pytest.raises(openai.InternalServerError, match="at #/next"):
        ask(node)


def test_a_forced_call_cannot_follow_a_prefill(qwen3_front):
    chat = [*QUESTION, {"role": "assistant", "content": "Well,"}]
    with pytest.raises(openai.BadRequestError, match="continue_final_message"):
        qwen3_front.chat(chat, tools=[WEATHER], tool_choice="required", continue_final_message=True)


def test_values_that_change_nothing_are_not_refused(front):
    front.engine.says("Yes")
    assert front.content(best_of=1, modalities=["text"], echo=False, vllm_xargs={}) == "Yes"


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"bad_words": [""]}, "bad_words"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"stop_token_ids": [49152]}, "stop_token_ids"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"max_tokens": 8190}, "messages"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"mm_processor_kwargs": {"max_pixels": 9}}, "mm_processor_kwargs"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"best_of": 2}, "best_of"),
        ({"echo": True}, "echo"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structured_outputs"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "response_format",
        ),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_failure_in_preprocessing_is_an_error_response_even_for_a_stream(front, options, param):
    with pytest.raises(openai.BadRequestError) as raised:
        front.chat(stream=True, **options)
    assert raised.value.param == param
    assert not front.engine.bodies


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_with_no_engine_the_routes_say_how_to_add_one(smollm2, path):
    response = smollm2.post(path, json={"prompt": "a", "messages": QUESTION})
    assert response.status_code == 400
    assert "--engine local" in response.text


def test_with_no_tokenizer_only_ids_go_in_and_out(tmp_path):
    (tmp_path / "config.json").write_text((folder("smollm2") / "config.json").read_text())
    with replayed("smollm2", "--skip-tokenizer-init", files=tmp_path) as front:
        front.engine.script = lambda body: events([5, 6, 2, 7])
        [choice] = front.complete([1, 2, 3]).choices
        assert (choice.text, choice.token_ids, choice.finish_reason) == ("", [5, 6, 2], "stop")
        chunks = [chunk.choices[0] for chunk in front.complete([1], True, stop_token_ids=[6])]
        assert [(c.token_ids, c.stop_reason) for c in chunks] == [([5], None), ([6], 6)]
        needs_text = [
            ("/v1/completions", {"prompt": "text"}),
            ("/v1/completions", {"prompt": [1], "stop": "a"}),
            ("/v1/completions", {"prompt": [1], "echo": True}),
            ("/v1/completions", {"prompt": [1], "bad_words": ["a"]}),
            ("/v1/completions", {"prompt": [1], "response_format": {"type": "json_object"}}),
            ("/v1/chat/completions", {"messages": QUESTION}),
            ("/v1/chat/completions/render", {"messages": QUESTION}),
            ("/tokenize", {"prompt": "a"}),
            ("/detokenize", {"tokens": [1]}),
            ("/tokenizer_info", None),
        ]
        for path, body in needs_text:
            response = front.server.request("POST" if body else "GET", path, json=body)
            assert response.status_code == 400
            assert "--skip-tokenizer-init" in response.text
        assert front.client.models.list().data[0].max_model_len == 8192
        front.settles()
