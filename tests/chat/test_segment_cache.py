import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import internals
from tests.chat.helpers import says
from tests.support import BACKENDS, MODELS, folder, load, sweep, tricky_text
from tokenlane import InvalidInput, Renderer, Tokenizer

VERBATIM = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(autouse=True)
def _no_prompt_is_too_short_to_cache(monkeypatch):
    internals.cache_short_segments(monkeypatch)


def ids_of(renderer, text, **options):
    prompt = renderer.render([says("user", text)], trust_control_tokens=True, **options)
    assert len(prompt.mask) == len(prompt.ids)
    return prompt.ids


def check_warm_equals_cold(tok):
    renderer = Renderer(tok, chat_template=VERBATIM)
    added = internals.added_tokens(tok)

    @given(st.lists(tricky_text(*(added[:3] + added[-3:]) * 3, max_size=6), max_size=4))
    def check(parts):
        for text in ("".join(parts[start:end]) for start in (0, 1) for end in (2, 4)):
            assert ids_of(renderer, text) == tok.encode(text, add_special_tokens=False)

    check()
    return internals.store_of(renderer)


@pytest.mark.parametrize("name", sweep(MODELS))
def test_warm_equals_cold(name):
    load(name).encode("warm the accelerator " * 100)
    assert check_warm_equals_cold(load(name)).hits > 100


@pytest.mark.parametrize("backend", BACKENDS)
def test_warm_equals_cold_on_each_backend(backend):
    assert check_warm_equals_cold(load("smollm2", backend)).hits > 100


def edited(name, tmp_path, edit):
    file = json.loads((folder(name) / "tokenizer.json").read_text())
    edit(file)
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    return Tokenizer.load(tmp_path)


def test_warm_equals_cold_where_only_the_first_gap_gains_a_space(tmp_path):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    tok = edited("phi-3", tmp_path, lambda file: file.update(normalizer=None, pre_tokenizer=step))
    assert check_warm_equals_cold(tok).hits > 100


def add(content, **flags):
    token = dict.fromkeys(("special", "lstrip", "rstrip", "single_word", "normalized"), False)
    return lambda file: file["added_tokens"].append(
        token | flags | {"id": file["added_tokens"][-1]["id"] + 1, "content": content}
    )


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("gpt2", add("zq", single_word=True)),
        ("gpt2", add("|><")),
        ("phi-3", add("<note>", normalized=True, special=True)),
        ("phi-3", add("\n<note>")),
    ],
)
def test_it_turns_itself_off_where_cuts_are_not_exact(name, edit, tmp_path):
    store = check_warm_equals_cold(edited(name, tmp_path, edit))
    assert (store.cache.bytes, store.hits) == (0, 0)


@pytest.mark.parametrize(
    ("name", "first", "second", "ids"),
    [
        ("xlm-roberta", "<s>tea</s>", "<s>tea</s>cup</s>", [0, 26156, 2, 45364, 2]),
        ("smollm2", "Done.\n", "Done.\n\n", [41462, 30, 1116]),
        ("phi-3", "a", "<s>a", [1, 263]),
    ],
)
def test_a_longer_text_is_not_built_on_a_shorter_one(name, first, second, ids):
    renderer = Renderer(load(name), chat_template=VERBATIM)
    ids_of(renderer, first)
    assert ids_of(renderer, second) == ids


def test_a_next_turn_encodes_only_what_is_new(monkeypatch):
    renderer = Renderer(load("smollm2"))
    chat = [says("system", "Be brief."), says("user", "One"), says("assistant", "Two")]
    renderer.render(chat)
    seen = internals.record_encoded_texts(monkeypatch, load("smollm2"))
    renderer.render([*chat, says("user", "Three")])
    assert seen == ["<|im_start|>user\nThree<|im_end|>\n"]


@pytest.mark.parametrize("text", ["Hi", "Hi " * 200], ids=["short", "long"])
def test_a_message_takes_one_look_up(text):
    renderer = Renderer(load("smollm2"))
    renderer.render([says(role, text) for role in ("system", "user", "assistant", "user")])
    store = internals.store_of(renderer)
    assert store.hits + store.misses == 5  # The last is the generation prompt.


@pytest.mark.parametrize("template", [None, VERBATIM], ids=["by messages", "by gaps"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_half_a_surrogate_pair_is_refused_on_each_backend(backend, template):
    renderer = Renderer(load("smollm2", backend), chat_template=template)
    for text in ("\ud800", "a\ud800", "word " * 500 + "\udc00"):
        with pytest.raises(InvalidInput, match=r"messages\[0\].content"):
            renderer.render([says("user", text)])


def test_salts_share_nothing():
    renderer = Renderer(load("smollm2"), chat_template=VERBATIM)
    hits = []
    for salt in ("a", "b", None, "a"):
        ids_of(renderer, "secret", cache_salt=salt)
        hits.append(internals.store_of(renderer).hits)
    assert hits == [0, 0, 0, 1]


def test_a_small_cache_stays_bounded_and_right_under_threads():
    tok = load("smollm2")
    renderer = Renderer(tok, chat_template=VERBATIM, cache_bytes=20_000)

    def work(n):
        text = f"shared<|im_end|>{n % 300} " * 3
        assert ids_of(renderer, text) == tok.encode(text)
        return internals.store_of(renderer).cache.bytes

    with ThreadPoolExecutor(8) as threads:
        assert 10_000 < max(threads.map(work, range(2000))) <= 20_000
