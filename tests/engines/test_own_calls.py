"""Which grammar each kind of engine is given for tool calls, and what happens if it refuses."""

import json

import jsonschema
import openai
import pytest

from tests.engines.replay import events
from tests.engines.serving import QUESTION, Front, replayed
from tests.engines.test_routes import CALL, CLOCK, NO_THINKING, WEATHER
from tests.serving import serve
from tests.support import folder, load
from tokenlane import EngineError, Step
from tokenlane.engines.table import make_engine

OWN_CALL = f"<tool_call>\n{CALL}\n</tool_call>"
WRONG_CALL = OWN_CALL.replace("Oslo", "Rome")
STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
REFUSAL = [400, b'{"error": {"message": "Unknown grammar."}}']


def sent_tag(front):
    return front.engine.bodies[-1]["structured_outputs"]["structural_tag"]


def city_of(reply):
    return json.loads(reply.choices[0].message.tool_calls[0].function.arguments)["city"]


def refuses_tags(front, text):
    ids = load("qwen3").encode(f"{text}<|im_end|>")

    def script(body):
        return REFUSAL if "structural_tag" in body.get("structured_outputs", ()) else events(ids)

    front.engine.script = script


@pytest.mark.parametrize("tool_choice", ["required", WEATHER])
def test_a_forced_call_goes_as_a_structural_tag_and_render_gives_the_same(qwen3, tool_choice):
    qwen3.engine.says(OWN_CALL)
    options = {"tools": [CLOCK, WEATHER], "tool_choice": tool_choice, **NO_THINKING}
    assert city_of(qwen3.chat(**options)) == "Oslo"
    assert ("clock" in sent_tag(qwen3)) == (tool_choice == "required")
    body = {"messages": QUESTION, **options}
    rendered = qwen3.server.post("/v1/chat/completions/render", json=body).json()
    assert rendered["sampling_params"]["structured_outputs"]["structural_tag"] == sent_tag(qwen3)


def test_only_a_strict_tool_puts_a_free_reply_under_a_grammar(qwen3):
    qwen3.engine.says(WRONG_CALL)
    assert city_of(qwen3.chat(tools=[WEATHER])) == "Rome"
    assert "structured_outputs" not in qwen3.engine.bodies[-1]

    qwen3.engine.says(f"<think>Hm.</think>One moment.\n{OWN_CALL}")
    reply = qwen3.chat(tools=[STRICT])
    assert (reply.choices[0].message.content, city_of(reply)) == ("One moment.", "Oslo")
    assert "Lima" in sent_tag(qwen3)
    assert len(qwen3.engine.bodies) == 2


def test_a_tool_that_is_not_strict_keeps_free_arguments_beside_one_that_is(qwen3):
    qwen3.engine.says(WRONG_CALL)
    strict_clock = {"type": "function", "function": {"name": "clock", "strict": True}}
    assert city_of(qwen3.chat(tools=[strict_clock, WEATHER])) == "Rome"


def test_an_engine_that_refuses_the_tag_is_given_the_json_list(qwen3):
    refuses_tags(qwen3, f"[{CALL}]")
    assert city_of(qwen3.chat(tools=[WEATHER], tool_choice="required", **NO_THINKING)) == "Oslo"
    schema = qwen3.engine.bodies[-1]["structured_outputs"]["json"]
    fits = jsonschema.Draft202012Validator(schema).is_valid
    assert fits([json.loads(CALL)])
    assert not any(map(fits, [[], [json.loads(CALL.replace("Oslo", "Rome"))]]))
    assert "refused a grammar" in qwen3.server.log.read_text()


def test_a_strict_call_is_checked_where_the_engine_cannot_hold_it(qwen3):
    refuses_tags(qwen3, OWN_CALL)
    assert city_of(qwen3.chat(tools=[STRICT])) == "Oslo"
    refuses_tags(qwen3, WRONG_CALL)
    with pytest.raises(openai.InternalServerError, match="does not fit the tools"):
        qwen3.chat(tools=[STRICT])


def test_a_keyword_that_a_tag_would_skip_keeps_the_json_list(qwen3):
    parameters = {"properties": {"n": {"type": "integer", "multipleOf": 5}}}
    tool = {"type": "function", "function": {"name": "count", "parameters": parameters}}
    qwen3.engine.says('[{"name": "count", "arguments": {"n": 10}}]')
    qwen3.chat(tools=[tool], tool_choice="required", **NO_THINKING)
    assert "json" in qwen3.engine.bodies[-1]["structured_outputs"]


def test_gpt_oss_makes_a_forced_call_in_a_message_after_its_reasoning():
    tok = load("gpt-oss")
    thought = "<|channel|>analysis<|message|>Hm.<|end|>"
    call = "<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json"
    call += '<|message|>{"city":"Oslo"}<|call|>'
    with replayed("gpt-oss") as front:
        front.engine.script = lambda body: events(
            tok.encode(call if "structured_outputs" in body else thought)
        )
        reply = front.chat(tools=[WEATHER], tool_choice="required")
        assert (reply.choices[0].message.reasoning, city_of(reply)) == ("Hm.", "Oslo")
        assert tok.decode(front.engine.bodies[-1]["prompt"]).endswith(thought)


class Obedient:
    """It says the first of its replies that the grammar allows."""

    async def start(self, tokenizer):
        self.tokenizer = tokenizer

    async def generate(self, prompt, sampling):
        for text in (WRONG_CALL, OWN_CALL, f"[{CALL}]"):
            ids = self.tokenizer.encode(f"{text}<|im_end|>")
            if not sampling.grammar or all(map(sampling.grammar.copy().accept, ids)):
                yield Step(ids, finish_reason="stop")
                return

    async def close(self):
        pass


class OptsIn(Obedient):
    call_grammar = "lark"


class Misspelled(Obedient):
    call_grammar = "ebnf"


@pytest.mark.parametrize(
    ("engine", "forced", "strict_city"),
    [("Obedient", f"[{CALL}]", "Rome"), ("OptsIn", OWN_CALL, "Oslo")],
    ids=["Obedient", "OptsIn"],
)
def test_a_users_engine_keeps_the_json_list_unless_it_opts_in(
    engine, forced, strict_city, monkeypatch, pytestconfig
):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    with serve(folder("qwen3"), "--engine", f"{__name__}:{engine}") as server:
        front = Front(server)
        options = {"tool_choice": "required", "return_token_ids": True, **NO_THINKING}
        reply = front.chat(tools=[WEATHER], **options)
        assert city_of(reply) == "Oslo"
        assert load("qwen3").decode(reply.choices[0].token_ids[:-1]) == forced
        assert city_of(front.chat(tools=[STRICT])) == strict_city


def test_an_unknown_notation_is_refused_at_the_start():
    with pytest.raises(EngineError, match="call_grammar must be one of: lark"):
        make_engine(f"{__name__}:Misspelled", None, None, "m", None)
