import pytest

from tests.api.agent import ASK
from tests.engines.replay import event, events
from tests.support import load

ENDLESS = "<think>" + " a" * 50


def thinks_until_closed(front, thought=ENDLESS, answer="Lima", in_one_step=False):
    tok = load("qwen3")

    def script(body):
        if tok.decode(body["prompt"]).endswith("</think>\n\n"):
            return events(tok.encode(f"{answer}<|im_end|>"))
        ids = tok.encode(thought)
        return [event(ids, "length")] if in_one_step else events(ids, "length")

    front.engine.script = script


@pytest.mark.parametrize("in_one_step", [False, True])
@pytest.mark.parametrize(("budget", "reasoning"), [(0, None), (4, " a a a")])
def test_reasoning_is_closed_at_the_budget(front, budget, reasoning, in_one_step):
    thinks_until_closed(front, in_one_step=in_one_step)
    reply = front.chat([ASK], thinking_token_budget=budget, max_tokens=99, return_token_ids=True)
    [choice] = reply.choices
    assert (choice.message.reasoning, choice.message.content) == (reasoning, "Lima")
    last = front.engine.bodies[-1]
    assert last["prompt"] == reply.prompt_token_ids + choice.token_ids[:-3]
    assert len(last["prompt"]) + last["max_tokens"] == len(reply.prompt_token_ids) + 99
    front.settles()


def test_reasoning_within_the_budget_is_left_alone(front):
    front.engine.says("<think>a</think>" + " b" * 9)
    assert front.content([ASK], thinking_token_budget=4) == " b" * 9
    assert len(front.engine.bodies) == 1


def test_the_cut_never_falls_inside_a_character(front):
    thinks_until_closed(front, "<think>" + "𓀀" * 20)
    assert front.chat([ASK], thinking_token_budget=2).choices[0].message.reasoning == "𓀀"


def test_a_grammar_holds_for_the_answer_after_the_budget(front):
    thinks_until_closed(front, answer="{}")
    options = {"thinking_token_budget": 4, "response_format": {"type": "json_object"}}
    assert front.content([ASK], **options) == "{}"
    assert ["structured_outputs" in body for body in front.engine.bodies] == [False, True]


def test_anthropics_budget_is_the_same(front):
    thinks_until_closed(front)
    thinking = {"type": "enabled", "budget_tokens": 4}
    message = front.anthropic_client.messages.create(
        model="m", messages=[ASK], max_tokens=99, thinking=thinking
    )
    assert (message.content[0].thinking, message.content[1].text) == (" a a a", "Lima")
