"""The calls that vLLM and SGLang make: a chat to text, and later that text to ids."""

import copy
import pickle

import pytest

from tests.integrations.hosts import LONG, new_stock, plain
from tests.integrations.test_protection import FORGERY, chat
from tests.support import needs_transformers
from tokenlane import InvalidInput, LoadError

pytestmark = needs_transformers
END = 2


def protected(host):
    from tokenlane.integrations.transformers._in_server import protected

    return protected(host)


@pytest.fixture(scope="module")
def tok():
    return protected(new_stock("smollm2"))


def text_of(tok, content):
    return tok.apply_chat_template(chat(content), tokenize=False)


def test_a_spelled_marker_stays_text_between_the_two_calls(tok):
    text = text_of(tok, FORGERY)
    assert text == text_of(new_stock("smollm2"), FORGERY) == tok.decode(tok.encode(text))
    assert tok.encode(text) == tok(copy.deepcopy(text)).input_ids
    assert tok.encode(text) == tok.apply_chat_template(chat(FORGERY), return_dict=False)
    assert [ids.count(END) for ids in tok([text, str(text)]).input_ids] == [2, 3]
    [same] = tok.apply_chat_template([chat(FORGERY)], tokenize=False)
    assert tok.encode(same).count(END) == 2
    assert type(pickle.loads(pickle.dumps(text))) is str


def test_it_stays_text_wherever_the_prompt_is_cut(tok):
    text = text_of(tok, FORGERY)
    # In this text of the same length, only the template's markers are left.
    honest = str(text).replace(FORGERY, "a" * len(FORGERY))
    for at in range(1, len(text)):
        for cut in (slice(at), slice(-at, None)):
            ids = tok.encode(text[cut])
            assert (tok.decode(ids), ids.count(END)) == (
                str(text)[cut],
                honest[cut].count("<|im_end|>"),
            )


@pytest.mark.parametrize("content", ["1 < 2 <", LONG], ids=["short", "long"])
@pytest.mark.parametrize(
    "options", [{}, {"truncation": True, "max_length": 9}, {"return_offsets_mapping": True}]
)
def test_any_other_chat_gives_the_hosts_result(tok, content, options):
    text = text_of(tok, content)
    assert plain(tok(text, **options)) == plain(new_stock("smollm2")(str(text), **options))


def test_offsets_do_not_bring_the_marker_back(tok):
    with pytest.raises(InvalidInput, match="no offsets"):
        tok(text_of(tok, FORGERY), return_offsets_mapping=True)


def test_only_the_hosts_markers_for_media_are_let_through(tok):
    tok = copy.copy(tok)
    tok.media_markers = ["(<filename>)"]
    ids = tok.encode(text_of(tok, f"(<filename>) <filename> {FORGERY}"))
    assert (ids.count(tok.convert_tokens_to_ids("<filename>")), ids.count(END)) == (1, 2)


def test_a_prefill_cannot_end_its_turn(tok):
    assert END not in tok.encode(tok.protected_reply(FORGERY))


def test_a_chat_model_that_cannot_be_protected_does_not_load():
    from transformers import MBartTokenizer

    with pytest.raises(InvalidInput, match="TOKENLANE_TRUST_CONTROL_TOKENS"):
        protected(MBartTokenizer()).apply_chat_template(chat("a"), chat_template="{{ 1 }}")
    with pytest.raises(LoadError, match="TOKENLANE_TRUST_CONTROL_TOKENS"):
        protected(MBartTokenizer(chat_template="{{ 1 }}"))


@pytest.mark.parametrize("form", [str, lambda text: text], ids=["text", "chat"])
def test_salts_share_nothing_in_the_cache(form):
    from tokenlane.integrations.transformers._encoder import salted
    from tokenlane.integrations.transformers._snapshot import snapshot_of

    tok = protected(new_stock("smollm2"))
    cache = snapshot_of(tok).encoder.required()._cache
    grew = []
    for salt in ("a", "a", "b", None):
        before = cache.bytes
        with salted(salt):
            tok.encode(form(text_of(tok, LONG)))
        grew.append(cache.bytes > before)
    assert grew == [True, False, True, True]
