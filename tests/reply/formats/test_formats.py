import pickle
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reply.replies import FORMATS, as_format, encode, format_detected_in, run, start
from tests.support import load
from tokenlane import InvalidInput, ReplyFormat


def test_a_format_is_a_value():
    own = ReplyFormat("own", reasoning=["<r>{text}</r>"])
    assert {own, pickle.loads(pickle.dumps(own))} == {ReplyFormat("own", reasoning="<r>{text}</r>")}
    assert as_format(own) is own
    assert as_format({"name": "own", "reasoning": "<r>{text}</r>"}) == own
    assert as_format(None) is None


def test_markers_leave_out_what_frames_a_turn():
    assert FORMATS["hermes"].markers == {"<think>", "</think>", "<tool_call>", "</tool_call>"}
    assert FORMATS["hermes"].reasoning_markers == ("<think>", "</think>")
    assert FORMATS["llama_3"].reasoning_markers is None
    assert not any("<|end|>" in marker for marker in FORMATS["gpt_oss"].markers)


def test_an_unknown_template_is_not_guessed_at():
    assert format_detected_in("{% for tool in tools %}Call {{ tool }} in JSON.{% endfor %}") is None
    assert format_detected_in("<tool_call>{{ call.name }}\n```json\n{{ call.arguments }}") is None


def test_a_users_own_format_is_read():
    own = {
        "reasoning": "<plan>\n{text}\n</plan>\n",
        "calls": '\n<use tool="{name}">{pairs}</use>',
        "pairs": "<set {key}>{value}</set>",
    }
    tok = load("smollm2")
    ids = encode(tok, '<plan>\na\n</plan>\nb\n<use tool="f"><set s>1</set> <set n>1</set></use>')
    assert run(start(tok, own), ids) == ("b", "a", [("f", '{"s": "1", "n": 1}')])


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        ("hermez", "hermes"),
        (7, "hermes"),
        ({"call": "x"}, "calls"),
        ({"calls": 3}, "string"),
        ({"calls": "<a>{text}"}, "exactly one"),
        ({"calls": "<a>{arguments}"}, "{name}"),
        ({"calls": "{call}"}, "begin with a marker"),
        ({"calls": "<a>{name}{pairs}"}, "pairs"),
        ({"calls": "<a>{id}{id}{call}"}, "repeat"),
        ({"pairs": "<a>{value}</a>"}, "{key}"),
        ({"reasoning": "<a>{text}"}, "after its body"),
        ({"ignore": " "}, "blank"),
        ({"ignore": "{skip}a"}, "each entry of ignore"),
        ({"quote": "a" * 257}, "at most 256"),
        ({"separator": 1}, "takes strings"),
        ({"quote": "\udc00"}, "surrogate"),
    ],
)
def test_a_bad_format_is_refused_with_a_hint(value, hint):
    with pytest.raises(InvalidInput) as caught:
        as_format(value)
    assert hint in str(caught.value)
    assert caught.value.param == "reply_format"


# What a model writes in each slot of a pattern.
SLOTS = {
    "name": "f",
    "key": "s",
    "skip": "",
    "value": "1",
    "call": '{"name": "f", "arguments": {}}',
    "arguments": "{}",
    "object": "{}",
}


def one_call_in(description):
    text = description.get("call_lists", "{calls}").replace("{calls}", description["calls"])
    text = text.replace("{pairs}", description["pairs"]).removeprefix("^")
    return re.sub(r"\{(\w+)}", lambda slot: SLOTS[slot[1]], text)


def test_any_format_that_is_accepted_can_be_run():
    marks = st.sampled_from([*"(\\a", "<b>"])
    odd_pieces = st.sampled_from([*"^ \n", "{name}", "{skip}", "{key}"])
    edge = st.lists(marks | odd_pieces, max_size=3).map("".join)
    # Most patterns need a marker at their start, so that is what they often get.
    opener = st.tuples(marks, edge).map("".join) | marks | edge

    def around(*bodies):
        return st.tuples(opener, st.sampled_from(bodies), edge).map("".join)

    fields = {
        "reasoning": around("a{text}<b>"),
        "call_lists": around("{calls}"),
        "ignore": opener,
        "separator": edge,
        "quote": edge,
    }
    calls = around("{call}", "{name}{arguments}", "{name}{pairs}", "{name}{object}")
    required = {"calls": calls, "pairs": around("{key}a{value}<b>")}
    tok = load("smollm2")
    outcomes = Counter()

    @given(
        st.fixed_dictionaries(required, optional=fields), st.lists(edge | st.sampled_from("f{}"))
    )
    def check(description, noise):
        try:
            reply = start(tok, description)
        except InvalidInput:
            outcomes["refused"] += 1
            return
        run(reply, encode(tok, "".join(noise)))
        assert reply.finish_reason
        _, _, calls = run(start(tok, description), encode(tok, one_call_in(description)))
        outcomes["accepted"] += 1
        outcomes["gave a call"] += bool(calls)

    check()
    assert min(outcomes["accepted"], outcomes["gave a call"], outcomes["refused"]) >= 15
