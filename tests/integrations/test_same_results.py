"""The wrapped tokenizer against the stock one, over generated texts and options."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.integrations.hosts import LONG, new_stock, outcome, pair, plain, wrap
from tests.support import DATA_MODELS, HUB, conversations, needs_transformers, tricky_text

pytestmark = [needs_transformers, pytest.mark.filterwarnings("ignore:`max_length` is ignored")]
# The large vocabularies take seconds each to load.
QUICK = ["gpt2", "smollm2", "t5", "bert", "roberta", "phi-3"]
EVERY_MODEL = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
    for name in [*HUB, *DATA_MODELS]
]

COMMON_OPTIONS = {
    "add_special_tokens": st.booleans(),
    "split_special_tokens": st.booleans(),
    "truncation": st.sampled_from([True, False, "only_first", "only_second"]),
    "max_length": st.sampled_from([0, 1, 2, 3, 8, 16, 64, 1000]),
    "padding": st.sampled_from([True, False, "max_length"]),
    "padding_side": st.sampled_from(["left", "right"]),
    "pad_to_multiple_of": st.sampled_from([None, 8]),
    "return_tensors": st.sampled_from([None, "np"]),
    "return_attention_mask": st.booleans(),
    "return_token_type_ids": st.booleans(),
    "return_special_tokens_mask": st.booleans(),
    "return_length": st.booleans(),
}
RARE_OPTIONS = {
    "return_offsets_mapping": st.booleans(),
    "return_overflowing_tokens": st.booleans(),
    "stride": st.sampled_from([0, 2]),
    "is_split_into_words": st.booleans(),
}
OPTIONS = st.fixed_dictionaries({}, optional=COMMON_OPTIONS) | st.fixed_dictionaries(
    {}, optional=COMMON_OPTIONS | RARE_OPTIONS
)


def texts_for(host):
    return tricky_text(*list(host.get_added_vocab())[:4], *host.all_special_tokens[:3], LONG)


@pytest.fixture(scope="module", params=EVERY_MODEL)
def both(request):
    host, ours = pair(request.param)
    # Padding to a model's whole context would only take time.
    host.model_max_length = ours.model_max_length = 96
    return host, ours


@settings(max_examples=120)
@given(data=st.data(), options=OPTIONS, side=st.sampled_from(["left", "right"]))
def test_call_and_encode(both, data, options, side):
    host, ours = both
    host.truncation_side = ours.truncation_side = side
    one = texts_for(host)
    two = st.lists(one, min_size=2, max_size=2)
    inputs = st.tuples(one) | st.tuples(st.lists(one, max_size=3))
    args = data.draw(
        inputs if data.draw(st.integers(0, 3)) else st.tuples(one, one) | st.tuples(two, two)
    )
    assert outcome(ours, *args, **options) == outcome(host, *args, **options)
    assert outcome(ours.encode, *args, **options) == outcome(host.encode, *args, **options)


@settings(max_examples=20)
@given(data=st.data(), skip=st.booleans(), clean=st.sampled_from([None, True, False]))
def test_decode(both, data, skip, clean):
    host, ours = both
    ids = st.lists(st.integers(0, 600) | st.sampled_from(host.all_special_ids), max_size=12)
    batch = data.draw(st.lists(ids, min_size=1, max_size=3))
    options = {"skip_special_tokens": skip, "clean_up_tokenization_spaces": clean}
    assert ours.decode(batch[0], **options) == host.decode(batch[0], **options)
    assert ours.batch_decode(batch, **options) == host.batch_decode(batch, **options)


@settings(max_examples=25)
@given(
    data=st.data(),
    options=st.fixed_dictionaries(
        {},
        optional={
            "tokenize": st.booleans(),
            "return_dict": st.booleans(),
            "add_generation_prompt": st.booleans(),
            "continue_final_message": st.booleans(),
            **{key: COMMON_OPTIONS[key] for key in ("padding", "max_length", "return_tensors")},
            "truncation": st.booleans(),
        },
    ),
)
def test_apply_chat_template(both, data, options):
    host, ours = both
    chat = st.lists(texts_for(host), min_size=1, max_size=3).map(
        lambda texts: [
            {"role": "assistant" if turn % 2 else "user", "content": text}
            for turn, text in enumerate(texts)
        ]
    )
    given = data.draw(chat | st.lists(chat, min_size=2, max_size=2))
    expected = outcome(host.apply_chat_template, given, **options)
    assert outcome(ours.apply_chat_template, given, **options) == expected


def test_words_tokens_and_offsets_are_those_of_the_call(both):
    host, ours = both
    texts, options = [LONG, "two words"], {"padding": True, "truncation": True, "max_length": 12}
    host.truncation_side = ours.truncation_side = "right"
    got, expected = ours(texts, **options), host(texts, **options)
    texts.clear()
    ours.truncation_side = "left"
    for batch in (got, pickle.loads(pickle.dumps(got))):
        assert batch.is_fast
        assert type(batch[1]) is type(expected[1])
        assert batch.word_ids(1) == expected.word_ids(1)
        assert batch.tokens(0) == expected.tokens(0)
        assert [e.offsets for e in batch.encodings] == [e.offsets for e in expected.encodings]
    assert ours.tokenize(LONG) == host.tokenize(LONG)


def test_usual_calls_run_on_our_encoder_and_rebuild_nothing(both, monkeypatch):
    from tokenlane.integrations.transformers._snapshot import Snapshot

    host, ours = both
    monkeypatch.delattr(Snapshot, "run")
    monkeypatch.delattr(Snapshot, "__init__")
    options = {"padding": True, "truncation": True, "max_length": 20, "return_tensors": "np"}
    ours.truncation_side = host.truncation_side
    assert plain(ours([LONG, "a"], **options)) == plain(host([LONG, "a"], **options))


@pytest.mark.parametrize(
    "bad",
    [None, 5, b"a", ["a", 5], [], "cut \ud83e", LONG + "\ud83e"],
    ids=lambda bad: ascii(bad)[:12],
)
def test_bad_input_gets_the_hosts_own_error(bad):
    host, ours = pair("gpt2")
    with pytest.raises((TypeError, ValueError, IndexError)):
        ours(bad)
    assert outcome(ours, bad) == outcome(host, bad)


@pytest.mark.full
def test_an_agents_turns_give_cold_ids_from_a_warm_cache():
    host = new_stock("qwen3")
    ours = wrap(host)
    for chat in conversations("tau-bench-airline")[:3]:
        for end in range(2, len(chat["messages"]), 3):
            given = {"conversation": chat["messages"][:end], "tools": chat["tools"]}
            assert ours.apply_chat_template(**given) == host.apply_chat_template(**given)


def test_assistant_mask():
    host, ours = pair("smollm2")
    template = (
        "{% for m in messages %}<|im_start|>{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    chat = [{"role": "user", "content": LONG}, {"role": "assistant", "content": "Two words"}]
    options = {"chat_template": template, "return_assistant_tokens_mask": True}
    got = ours.apply_chat_template(chat, **options)
    assert got == host.apply_chat_template(chat, **options)
    assert sum(got["assistant_masks"]) == 2
