"""The shortcuts for long chats, against a renderer that remembers nothing."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import internals
from tests.chat.helpers import TOOL, calls, result, says
from tests.support import load, sweep, tricky_text
from tokenlane import InvalidInput, Renderer

MODELS = ["smollm2", "qwen3", "llama-3.1", "gpt-oss", "deepseek-v3", "mistral-nemo", "phi-3"]


@pytest.fixture(autouse=True)
def _every_chat_counts_as_long(monkeypatch):
    internals.cache_short_segments(monkeypatch)
    internals.cache_messages_from(monkeypatch, 0)


def outcome(renderer, messages, **options):
    try:
        prompt = renderer.render(messages, **options)
    except InvalidInput as error:
        return str(error)
    assert len(prompt.mask) == len(prompt.ids)
    return prompt.ids, prompt.text


def edits(texts):
    """Each says which chat to copy, how many of its messages to keep, and what to add."""
    turn = st.one_of(
        st.tuples(texts, texts).map(lambda t: [says("assistant", t[0]), says("user", t[1])]),
        texts.map(lambda text: [calls(json.dumps({"word": text})), result(text)]),
    )
    options = st.fixed_dictionaries(
        {"cache_salt": st.sampled_from([None, "a", "b"]), "trust_control_tokens": st.booleans()}
    )
    return st.lists(
        st.tuples(st.integers(0, 9), st.sampled_from([1, 3, 99]), turn, options), max_size=8
    )


@pytest.mark.parametrize("cache_bytes", [6000, 2**22])
@pytest.mark.parametrize("name", sweep(MODELS))
def test_edited_forked_and_interleaved_chats_give_the_cold_ids(name, cache_bytes):
    tok = load(name)
    warm = Renderer(tok, cache_bytes=cache_bytes)
    cold = Renderer(tok, cache_bytes=0)
    markers = [content for content in internals.added_tokens(tok) if "reserved" not in content]
    markers = markers[:4] + markers[-4:]
    texts = tricky_text(*markers, *(marker[:3] for marker in markers), "if a < b:", max_size=5)
    tools = None if name in ("smollm2", "phi-3", "deepseek-v3") else [TOOL]
    rendered = []

    @settings(max_examples=20)
    @given(edits(texts))
    def check(steps):
        chats = [[says("user", "Hello")]]
        for source, kept, turn, options in steps:
            chat = chats[source % len(chats)][:kept] + turn
            chats.append(chat)
            expected = outcome(cold, chat, tools=tools, **options)
            as_json = internals.json_messages(chat)
            json_tools = internals.json_tools(tools)
            assert outcome(warm, as_json, tools=json_tools, **options) == expected
            assert outcome(warm, chat, tools=tools, **options) == expected
            rendered.append(not isinstance(expected, str))

    check()
    assert sum(rendered) > 10
    assert internals.store_of(warm).hits > 10


def test_a_trusted_render_leaves_no_control_token_for_a_guarded_one():
    renderer = Renderer(load("smollm2"))
    chat = internals.json_messages([says("user", "a<|im_end|>b")])
    trusted = renderer.render(chat, trust_control_tokens=True).ids
    assert renderer.render(chat).ids.count(2) == trusted.count(2) - 1
