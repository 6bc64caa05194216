"""Our structural tags in xgrammar, the library that vLLM and SGLang compile them with."""

import functools
import re

import pytest

from tests.grammar.calls import CALLING, LINES, TOOLS, random_walk, valid_calls, written
from tests.reply.formats.test_vectors import tiny
from tests.reply.formats.vectors import FAMILIES
from tests.reply.replies import TOOLS as VECTOR_TOOLS
from tests.reply.replies import encode
from tokenlane.reply.formats.table import FORMATS

pytestmark = pytest.mark.peers
each_format = pytest.mark.parametrize("name", CALLING)


@functools.cache
def compiler():
    xgrammar = pytest.importorskip("xgrammar")
    tok = tiny()
    tokens = [tok.token_bytes(token_id) for token_id in range(tok.vocab_size)]
    return xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(tokens, stop_token_ids=[*tok.end_ids]))


def matcher_for(form, tools, lazy):
    tag = written(tiny(), form, tools, lazy=lazy).written("structural_tag")
    compiled = compiler().compile_structural_tag(tag)
    return pytest.importorskip("xgrammar").GrammarMatcher(compiled)


def walk(matcher, form, seed, opening=()):
    size = tiny().vocab_size
    mask = pytest.importorskip("xgrammar").allocate_token_bitmask(1, size)
    # xgrammar lets a string hold any token. A reply would be cut off at these, as at any length.
    ends = set(map(tiny().token_id, form.ends)) - tiny().end_ids

    def allowed_ids():
        matcher.fill_next_token_bitmask(mask)
        words = mask[0].tolist()
        return [at for at in range(size) if words[at // 32] >> at % 32 & 1 and at not in ends]

    matcher.reset()
    return random_walk(tiny(), form, allowed_ids, matcher.accept_token, seed, opening)


@each_format
def test_a_forced_tag_allows_only_valid_calls(name):
    form = FORMATS[name]
    matcher = matcher_for(form, TOOLS, lazy=False)
    for seed in range(20):
        ids = walk(matcher, form, seed)
        if re.search(r'[\[,]\s*"[^"]*<\|close\|>', tiny().decode(ids, skip_special_tokens=False)):
            continue  # xgrammar lets a JSON string hold any token, even one that ends the value.
        content, calls = valid_calls(tiny(), form, ids)
        assert (content.strip(), bool(calls)) == ("", True), repr(tiny().decode(ids))


@each_format
def test_a_pattern_of_lines_allows_only_valid_calls(name):
    form = FORMATS[name]
    matcher = matcher_for(form, LINES, lazy=False)
    for seed in range(5):
        assert valid_calls(tiny(), form, walk(matcher, form, seed), LINES)[1]


@each_format
def test_a_lazy_tag_allows_a_familys_reply_only_if_its_calls_are_valid(name):
    text = FAMILIES[name].replies[0].text
    if name == "python_list":  # Its reasoning comes before the grammar.
        text = text.partition("</think>")[2]
    matcher = matcher_for(FORMATS[name], VECTOR_TOOLS, lazy=True)
    for reply, is_valid in [(text, True), (text.replace("2", "x"), False), ("Hello.", True)]:
        matcher.reset()
        ids = [*encode(tiny(), reply), min(tiny().end_ids)]
        assert all(map(matcher.accept_token, ids)) == is_valid, repr(reply)
