"""Grammars for tool calls in each model's own format."""

import json
import re
from importlib import metadata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from tests import internals
from tests.grammar.calls import (
    CALLING,
    INVALID,
    TOOLS,
    VALID,
    allowed_ids,
    allows,
    compiler,
    function,
    matcher_for,
    random_walk,
    valid_calls,
    written,
)
from tests.reply import round_trip
from tests.reply.formats.test_vectors import tiny
from tests.reply.formats.vectors import FAMILIES
from tests.reply.replies import FORMATS, encode, with_marker_tokens
from tests.reply.replies import TOOLS as VECTOR_TOOLS
from tests.reply.test_round_trip import expected
from tests.support import sweep, template_sweep
from tokenlane import InvalidInput, ReplyFormat

each_format = pytest.mark.parametrize("name", sweep(CALLING))
WRITING_CALLS = template_sweep(lambda path: "calls" in expected(path)[1])


def walk(matcher, form, seed, opening=()):
    matcher = matcher.copy()
    return random_walk(
        tiny(), form, lambda: allowed_ids(matcher, tiny()), matcher.accept, seed, opening
    )


@pytest.mark.extended
@each_format
def test_whatever_a_forced_grammar_allows_is_valid_calls_alone(name):
    form = FORMATS[name]
    for single in (False, True):
        matcher = matcher_for(tiny(), form, single=single)
        for seed in range(2 if single else 12):
            ids = walk(matcher, form, seed)
            content, calls = valid_calls(tiny(), form, ids)
            assert not content.strip(), repr(tiny().decode(ids))
            assert len(calls) == 1 if single else calls, repr(tiny().decode(ids))


@each_format
def test_whatever_a_lazy_grammar_allows_has_only_valid_calls(name):
    """Each walk begins as one of the family's replies, for as long as the grammar lets it."""
    form = FORMATS[name]
    tools = [*TOOLS, function("f", ["n"], n={"type": "integer", "minimum": 3})]
    matcher = matcher_for(tiny(), form, tools, lazy=True)
    count = 0
    for reply in FAMILIES[name].replies:
        for seed in range(3):
            ids = walk(matcher, form, seed, encode(tiny(), reply.text))
            count += len(valid_calls(tiny(), form, ids, tools)[1])
    assert count


@each_format
def test_a_lazy_grammar_allows_a_familys_whole_reply_and_any_prose(name):
    matcher = matcher_for(tiny(), FORMATS[name], VECTOR_TOOLS, lazy=True)
    if name != "python_list":  # Its reasoning comes before the grammar.
        assert allows(matcher, tiny(), FAMILIES[name].replies[0].text)
    for prose in ['{"name": "Ann"}', "[1] a < b\n>>> 1 + 1", "Action: go?a=1&to=2", "f is odd", ""]:
        assert allows(matcher, tiny(), prose), prose


@pytest.mark.extended
@pytest.mark.parametrize("template", WRITING_CALLS)
def test_what_a_template_writes_is_allowed_if_it_is_valid(template):
    tok = with_marker_tokens()
    renderer = round_trip.renderer_for(template, tok)
    ask = [{"role": "user", "content": "Go."}]

    def reply(*calls):
        listed = [
            {"id": f"call0000{at}", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for at, (name, arguments) in enumerate(calls)
        ]
        turn = {"role": "assistant", "content": "", "tool_calls": listed}
        prompt, text = round_trip.written(renderer, ask, turn, TOOLS)
        return prompt, text.partition("<|im_end|>")[0]

    prompt, text = reply(VALID[0])
    if "\\u" in text and Version(metadata.version("llguidance")) < Version("1.9.1"):
        pytest.skip("this llguidance takes no escaped characters")
    form = prompt.reply_format
    grammar = written(tok, form)
    forced = compiler(tok).compile(
        lark=grammar.written("lark"), reply_format=grammar.after_reasoning
    )
    lazy = matcher_for(tok, form, lazy=True)
    for call in VALID:
        text = reply(call)[1]
        assert allows(lazy, tok, text), repr(text)
        assert allows(forced, tok, text.rpartition("</think>")[2]), repr(text)
    if internals.chat_format(renderer).traits.parallel_calls:
        text = reply(*VALID)[1]
        assert allows(forced, tok, text.rpartition("</think>")[2]), repr(text)
    for call in INVALID:
        text = reply(call)[1]
        assert not allows(forced, tok, text.rpartition("</think>")[2]), repr(text)
        # Where no marker shows a call, another name is content.
        assert not allows(lazy, tok, text) or not valid_calls(tok, form, encode(tok, text))[1]


def test_a_users_format_has_a_grammar_too():
    form = ReplyFormat(
        "mine", calls='\n<use tool="{name}">{pairs}</use>', pairs="<set {key}>{value}</set>"
    )
    matcher = matcher_for(tiny(), form)
    assert allows(matcher, tiny(), '<use tool="find"><set q>owl</set></use>')
    for seed in range(10):
        assert valid_calls(tiny(), form, walk(matcher, form, seed))[1]


@pytest.mark.parametrize(
    ("name", "tool", "cause"),
    [
        ("qwen_xml", function("a b"), "its name"),
        ("qwen_xml", function("f", **{"a>b": {}}), "the key 'a>b'"),
        ("glm", function("f", a={"const": "</arg_value>"}), "holds a marker"),
    ],
)
def test_what_a_format_cannot_hold_is_named(name, tool, cause):
    with pytest.raises(InvalidInput, match=f"The tool '{tool['function']['name']}'.*{cause}"):
        written(tiny(), FORMATS[name], [tool])


# No marker of this format is a token, which the GBNF that we compile could not name.
PLAIN = ReplyFormat("plain", calls="({name}:{arguments})")
STRING_FORMATS = [
    *("date", "time", "date-time", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uri", "uuid"),
]


def gbnf_matcher(schema):
    """For one call with one argument. GBNF has no schemas, so we spell out each value's syntax."""
    grammar = written(tiny(), PLAIN, [function("f", ["x"], x=schema)], single=True)
    return compiler(tiny()).compile(gbnf=grammar.written("gbnf"))


def allows_argument(matcher, value):
    return allows(matcher, tiny(), f"(f:{json.dumps({'x': value})})")


@pytest.mark.extended
@given(*[st.integers(-1200, 1200) | st.integers(-(10**12), 10**12)] * 3)
def test_a_range_of_integers_has_exactly_its_numbers(first, second, other):
    low, high = sorted((first, second))
    matcher = gbnf_matcher({"type": "integer", "minimum": low, "maximum": high})
    for number in (low - 1, low, low + 1, high - 1, high, high + 1, other):
        assert allows_argument(matcher, number) == (low <= number <= high)


@pytest.mark.extended
@pytest.mark.parametrize(
    "pattern", [r"^[a-c\d-]{2,3}$", r"^(?:ab|c)+?\.\x41$", r"a[^\s\]]b", r"^a$|^\W*$", r"^.?[.]$"]
)
def test_a_pattern_means_what_it_means_to_python(pattern):
    matcher = gbnf_matcher({"type": "string", "pattern": pattern})

    @given(
        st.text("abc1-.A ]", max_size=5)
        | st.from_regex(re.compile(pattern, re.ASCII), alphabet="abc1-.A ]")
    )
    def check(text):
        assert allows_argument(matcher, text) == bool(re.search(pattern, text))

    check()


@pytest.mark.parametrize("name", STRING_FORMATS)
def test_a_formats_strings_are_valid_to_llguidance(name):
    """Its own formats are checked against the specification's test suite."""
    schema = {"type": "string", "format": name}
    theirs = compiler(tiny()).compile(json_schema=schema)
    ours = gbnf_matcher(schema)
    for seed in range(10):
        call = tiny().decode(walk(ours, PLAIN, seed))
        text = json.loads(call[call.index("{") : call.rindex("}") + 1])["x"]
        assert allows(theirs, tiny(), json.dumps(text)), repr(text)
