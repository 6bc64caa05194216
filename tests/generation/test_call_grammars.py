"""Which grammar each kind of engine is given for tool calls."""

import json

import openai
import pytest

from tests.api.test_completions import CALL, CLOCK, NO_THINKING, WEATHER
from tests.engines.replay import events
from tests.engines.serving import QUESTION, Front, replayed
from tests.generation.custom_engines import NATIVE_CALL, WRONG_CALL
from tests.internals import engine_named
from tests.reply.replies import template_holding
from tests.serving import serve
from tests.support import folder, load
from tokenlane import EngineError

STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
REFUSAL = [400, b'{"error": {"message": "Unknown grammar."}}']


@pytest.fixture
def vllm(qwen3_front):
    return qwen3_front


def sent_tag(front):
    return front.engine.bodies[-1]["structured_outputs"]["structural_tag"]


def city_of(reply):
    return json.loads(reply.choices[0].message.tool_calls[0].function.arguments)["city"]


@pytest.mark.parametrize("tool_choice", ["required", WEATHER])
def test_a_forced_call_goes_as_a_structural_tag_and_render_gives_the_same(vllm, tool_choice):
    vllm.engine.says(NATIVE_CALL)
    options = {"tools": [CLOCK, WEATHER], "tool_choice": tool_choice, **NO_THINKING}
    assert city_of(vllm.chat(**options)) == "Oslo"
    assert ("clock" in sent_tag(vllm)) == (tool_choice == "required")
    body = {"messages": QUESTION, **options}
    rendered = vllm.server.post("/v1/chat/completions/render", json=body).json()
    assert rendered["sampling_params"]["structured_outputs"]["structural_tag"] == sent_tag(vllm)


def test_only_a_strict_tool_puts_a_free_reply_under_a_grammar(vllm):
    vllm.engine.says(WRONG_CALL)
    assert city_of(vllm.chat(tools=[WEATHER])) == "Rome"
    assert "structured_outputs" not in vllm.engine.bodies[-1]

    vllm.engine.says(f"<think>Hm.</think>One moment.\n{NATIVE_CALL}")
    reply = vllm.chat(tools=[STRICT])
    assert (reply.choices[0].message.content, city_of(reply)) == ("One moment.", "Oslo")
    assert "Lima" in sent_tag(vllm)
    assert len(vllm.engine.bodies) == 2


def test_a_tool_that_is_not_strict_keeps_free_arguments_beside_one_that_is(vllm):
    vllm.engine.says(WRONG_CALL)
    strict_clock = {"type": "function", "function": {"name": "clock", "strict": True}}
    assert city_of(vllm.chat(tools=[strict_clock, WEATHER])) == "Rome"


def test_an_engine_that_refuses_the_grammar_is_not_asked_again(vllm):
    vllm.engine.script = lambda body: REFUSAL
    with pytest.raises(openai.BadRequestError, match="Unknown grammar"):
        vllm.chat(tools=[WEATHER], tool_choice="required", **NO_THINKING)
    assert len(vllm.engine.bodies) == 1


def test_a_call_in_another_form_than_the_one_asked_for_is_an_error(front):
    front.engine.says(f"[{CALL}]")
    with pytest.raises(openai.InternalServerError, match="where a call was due"):
        front.chat(tools=[WEATHER], tool_choice="required", **NO_THINKING)


def test_a_strict_call_that_the_engine_did_not_hold_is_an_error(front):
    front.engine.says(NATIVE_CALL)
    assert city_of(front.chat(tools=[STRICT])) == "Oslo"
    front.engine.says(WRONG_CALL)
    with pytest.raises(openai.InternalServerError, match='at #/city, "Rome" is not'):
        front.chat(tools=[STRICT])


@pytest.mark.parametrize("option", ["ignore_eos", "continue_final_message"])
def test_a_strict_tool_is_refused_beside_what_would_undo_it(vllm, option):
    chat = [*QUESTION, {"role": "assistant", "content": "Well,"}]
    with pytest.raises(openai.BadRequestError, match=option):
        vllm.chat(chat, tools=[STRICT], **{option: True})


def test_a_keyword_that_the_engine_skips_is_still_checked(vllm):
    parameters = {"properties": {"n": {"type": "integer", "multipleOf": 5}}}
    function = {"name": "count", "parameters": parameters, "strict": True}
    options = {"tools": [{"type": "function", "function": function}], **NO_THINKING}
    call = '<tool_call>\n{"name": "count", "arguments": {"n": %d}}\n</tool_call>'
    vllm.engine.says(call % 10)
    assert vllm.chat(**options).choices[0].finish_reason == "tool_calls"
    vllm.engine.says(call % 11)
    with pytest.raises(openai.InternalServerError, match="11 is not a multiple of 5"):
        vllm.chat(**options)


def serve_custom(engine):
    """SmolLM2, with a template that gives it Qwen's format."""
    template = template_holding('<tool_call> "arguments":')
    kind = f"tests.generation.custom_engines:{engine}"
    return serve(folder("smollm2"), "--chat-template", template, "--engine", kind)


def forced_text(front):
    options = {"tool_choice": "required", "return_token_ids": True, **NO_THINKING}
    reply = front.chat(tools=[WEATHER], **options)
    assert city_of(reply) == "Oslo"
    return load("smollm2").decode(reply.choices[0].token_ids[:-1])


@pytest.mark.extended
def test_a_users_engine_gets_grammars_in_the_models_own_format():
    with serve_custom("Obedient") as server:
        assert forced_text(Front(server)) == NATIVE_CALL
        assert city_of(Front(server).chat(tools=[STRICT])) == "Oslo"


@pytest.mark.extended
def test_an_engine_that_takes_only_schemas_gets_the_json_list():
    with serve_custom("TakesSchemas") as server:
        assert forced_text(Front(server)) == f"[{CALL}]"
        with pytest.raises(openai.BadRequestError, match="only if the reply must call"):
            Front(server).chat(tools=[STRICT])


def test_an_unknown_notation_is_refused_at_the_start():
    with pytest.raises(EngineError, match="call_grammar must be one of: lark"):
        engine_named("tests.generation.custom_engines:Misspelled")


@pytest.fixture(scope="module")
def gpt_oss():
    with replayed("gpt-oss") as front:
        yield front


@pytest.mark.extended
def test_gpt_oss_makes_a_forced_call_in_a_message_after_its_reasoning(gpt_oss):
    tok = load("gpt-oss")
    thought = "<|channel|>analysis<|message|>Hm.<|end|>"
    call = "<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json"
    call += '<|message|>{"city":"Oslo"}<|call|>'
    gpt_oss.engine.script = lambda body: events(
        tok.encode(call if "structured_outputs" in body else thought)
    )
    reply = gpt_oss.chat(tools=[WEATHER], tool_choice="required")
    assert (reply.choices[0].message.reasoning, city_of(reply)) == ("Hm.", "Oslo")
    assert tok.decode(gpt_oss.engine.bodies[-1]["prompt"]).endswith(thought)


@pytest.mark.extended
def test_gpt_oss_answers_under_a_grammar_in_its_final_channel(gpt_oss):
    tok, header = load("gpt-oss"), "<|channel|>final<|message|>"

    def script(body):
        text = "{}" if "structured_outputs" in body else f"{header}No."
        return events(tok.encode(f"{text}<|return|>"))

    gpt_oss.engine.script = script
    assert gpt_oss.content(response_format={"type": "json_object"}) == "{}"
    assert tok.decode(gpt_oss.engine.bodies[-1]["prompt"]).endswith(f"assistant{header}")
