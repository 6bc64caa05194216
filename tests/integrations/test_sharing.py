"""Threads, copies, edits, files and pickles."""

import copy
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integrations.hosts import LONG, new_stock, pair, plain, wrap
from tests.support import folder, needs_transformers
from tests.tokenizer.test_sharing import eager_switching  # noqa: F401
from tokenlane import InvalidInput, LoadError

pytestmark = needs_transformers
TEXT = "lamp " * 250
BATCH = [TEXT, "owl 🦉 " * 40, ""]
IDS = list(range(300, 500))


def operations(**extra):
    def cut(i):
        return {"truncation": True, "max_length": 5 + i} if i % 2 else {}

    return [
        lambda tok, i: tok.encode(TEXT, truncation=True, max_length=8, **extra),
        lambda tok, i: tok.encode(TEXT, **extra),
        lambda tok, i: tok.encode(TEXT, **cut(i), **extra),
        lambda tok, i: tok(BATCH, truncation=True, max_length=8, padding=True, **extra).data,
        lambda tok, i: tok(BATCH, **extra).data,
        lambda tok, i: tok(BATCH, **cut(i), **extra).data,
        lambda tok, i: tok.decode(IDS),
        lambda tok, i: tok.batch_decode([IDS, IDS[: i + 1]]),
    ]


@pytest.fixture(scope="module")
def gpt2():
    host = new_stock("gpt2")
    return host, wrap(host)


@pytest.mark.usefixtures("eager_switching")
@pytest.mark.parametrize("extra", [{}, {"return_offsets_mapping": True}], ids=["ours", "private"])
def test_all_64_pairs_of_operations_give_their_serial_results(gpt2, extra):
    (host, ours), together = gpt2, threading.Barrier(4, timeout=60)

    def race(operation):
        together.wait()
        return [operation(ours, i) for i in range(6)]

    serial = {op: [op(host, i) for i in range(6)] for op in operations(**extra)}
    with ThreadPoolExecutor(4) as threads:
        for both in itertools.product(serial, repeat=2):
            assert list(threads.map(race, both * 2)) == [serial[op] for op in both * 2]


def test_no_call_writes_to_the_backend(gpt2):
    backend = gpt2[1].backend_tokenizer
    gpt2[1]("a", "b", truncation=True, max_length=4, padding=True, split_special_tokens=True)
    assert (backend.truncation, backend.padding, backend.encode_special_tokens) == (None, None, 0)


def add_through_backend(tok):
    tok.backend_tokenizer.add_tokens(["owls 🦉"])


def lowercase(tok):
    from tokenizers import normalizers

    tok.backend_tokenizer.normalizer = normalizers.Lowercase()


EDITS = {
    "add_tokens": lambda tok: tok.add_tokens(["owls 🦉", "The"]),
    "a token in the vocabulary": lambda tok: tok.add_tokens("amp"),
    "add_special_tokens": lambda tok: tok.add_special_tokens({"pad_token": "and a"}),
    "pad_token": lambda tok: setattr(tok, "pad_token", "a"),
    "padding_side": lambda tok: setattr(tok, "padding_side", "left"),
    "add_bos_token": lambda tok: setattr(tok, "add_bos_token", True),
    "model_input_names": lambda tok: tok.model_input_names.append("token_type_ids"),
    "a stage": lowercase,
    "inside a stage": lambda tok: setattr(tok._tokenizer.pre_tokenizer, "add_prefix_space", True),
    "tokens through the backend": add_through_backend,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_reaches_only_its_own_object(gpt2, edit):
    def seen(tok):
        return len(tok), tok.special_tokens_map, plain(tok([LONG, "The owl"], padding=True))

    host, ours = gpt2
    before, edited_host = seen(host), copy.deepcopy(host)
    edited = copy.copy(ours)
    earlier_copy = copy.deepcopy(edited)
    assert edit(edited) == edit(edited_host)
    assert seen(edited) == seen(copy.deepcopy(edited)) == seen(edited_host) != before
    assert seen(ours) == seen(earlier_copy) == seen(host) == before


def test_wrapping_leaves_the_original_alone(gpt2):
    from tokenlane.integrations.transformers import wrap

    host = copy.deepcopy(gpt2[0])
    ours = wrap(host)
    host.add_tokens(["<b>"])
    ours.add_tokens(["<a>"])
    assert ours.encode("<a><b>") == [50257, 27, 65, 29]
    assert host.encode("<a><b>") == [27, 64, 29, 50257]
    again = wrap(ours)
    again.add_tokens(["<only in the copy>"])
    assert (type(again), len(again)) == (type(ours), len(ours) + 1)


def test_copies_and_edits_that_change_no_ids_share_the_encoder(gpt2, monkeypatch):
    from tokenlane import Tokenizer

    host, ours = gpt2
    monkeypatch.delattr(Tokenizer, "from_transformers")
    monkeypatch.delattr("tokenlane.integrations.transformers._snapshot.Snapshot.run")
    other = copy.deepcopy(ours)
    other.add_special_tokens({"cls_token": host.added_tokens_decoder[50256]})
    other.add_bos_token = True
    assert other.encode(LONG) == [50256, *host.encode(LONG)]


@pytest.mark.usefixtures("eager_switching")
def test_edits_disturb_neither_calls_in_flight_nor_each_other(gpt2):
    tok, texts = copy.copy(gpt2[1]), ["lamp " * 40, "owl"]
    expected = tok(texts)["input_ids"]

    def work(thread):
        for i in range(25):
            if thread < 2:
                assert tok.add_special_tokens({"pad_token": f"<pad {thread} {i}>"}) == 1
            else:
                rows = tok(texts, padding=True)["input_ids"]
                assert tok.batch_decode(rows, skip_special_tokens=True) == texts
                assert rows[0] == expected[0]

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    assert len(tok) == 50257 + 50


@pytest.mark.parametrize("name", ["smollm2", "t5"])
def test_saves_the_files_that_transformers_does(name, tmp_path):
    host = new_stock(name)
    ours = wrap(host)
    for tok, place in ((host, tmp_path / "stock"), (ours, tmp_path / "ours")):
        tok.add_tokens(["<note>"])
        tok.save_pretrained(place)
    stock, saved = (
        {path.name: path.read_bytes() for path in (tmp_path / side).iterdir()}
        for side in ("stock", "ours")
    )
    assert saved == stock
    again = type(ours).from_pretrained(tmp_path / "ours")
    assert type(again) is type(ours)
    assert again.encode("a<note>") == host.encode("a<note>")


def test_pickle_keeps_edits_and_stays_wrapped(gpt2):
    tok = copy.copy(gpt2[1])
    tok.add_tokens(["<note>"])
    tok.truncation_side = "left"
    again = pickle.loads(pickle.dumps(tok))
    assert type(again) is type(tok)
    assert again.encode(LONG + "<note>", truncation=True, max_length=1) == [50257]


def test_auto_tokenizer_passes_arguments_on_and_llguidance_accepts_the_result():
    import llguidance.hf

    from tokenlane.integrations.transformers import AutoTokenizer

    tok = AutoTokenizer.from_pretrained(folder("smollm2"), truncation_side="left")
    assert tok.encode("one two", truncation=True, max_length=1) == tok.encode(" two")
    assert tok.backend_tokenizer.truncation is None
    assert llguidance.hf.from_tokenizer(tok).tokenize_str("one two") == tok.encode("one two")


@pytest.mark.usefixtures("eager_switching")
def test_a_translation_tokenizer_switches_language_for_one_call_only():
    from transformers import MBartTokenizer

    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁tea", "▁Tee"]
    host = MBartTokenizer(vocab=[(p, 0.0) for p in pieces], src_lang="en_XX", tgt_lang="de_DE")
    ours = wrap(host)
    expected = host("tea " * 50, text_target="Tee").data
    assert expected["input_ids"][-1] != expected["labels"][-1]
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda _: ours("tea " * 50, text_target="Tee").data, range(200))
        assert list(results) == [expected] * 200


def test_clips_own_decoding_survives_an_edit():
    from transformers import CLIPTokenizer

    host = CLIPTokenizer(vocab={"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}, merges=[])
    ours = wrap(host)
    for tok in (host, ours):
        tok.add_tokens(["<new>"])
    assert ours.decode([2, 2, 3]) == host.decode([2, 2, 3])
    assert ours.decode([2, 2, 3]).endswith("<new>")


def test_a_stage_written_in_python_runs_on_a_private_backend():
    from tokenizers.pre_tokenizers import PreTokenizer

    class ByHyphens:
        def pre_tokenize(self, text):
            text.split(lambda _, piece: piece.split("-", "removed"))

    host = new_stock("bert")
    host.backend_tokenizer.pre_tokenizer = PreTokenizer.custom(ByHyphens())
    assert wrap(host).encode("lamp-" * 300) == host.encode("lamp-" * 300)


def test_a_vocabulary_that_skips_ids_keeps_its_numbering():
    from transformers import CLIPTokenizer

    host = CLIPTokenizer(vocab={"<|startoftext|>": 0, "<|endoftext|>": 2}, merges=[])
    ours = wrap(host)
    for tok in (host, ours):
        tok.add_tokens(["owls"])
    assert ours.encode(LONG) == copy.copy(ours).encode(LONG) == host.encode(LONG)


def test_bpe_dropout_takes_effect():
    tok = wrap(new_stock("gpt2"))
    tok.backend_tokenizer.model.dropout = 1.0
    assert len(tok.encode(TEXT, verbose=False)) == len(TEXT)


def test_training_gives_a_tokenizer_that_works(gpt2):
    host, ours = (tok.train_new_from_iterator([TEXT], 260) for tok in gpt2)
    assert ours.encode(TEXT) == host.encode(TEXT) != gpt2[0].encode(TEXT)


def test_what_cannot_be_wrapped():
    from transformers import ByT5Tokenizer

    from tokenlane.integrations.transformers import wrap

    in_python = ByT5Tokenizer()
    assert wrap(in_python) is in_python
    with pytest.raises(InvalidInput, match=r"not str\. Pass what AutoTokenizer"):
        wrap("gpt2")
    patched = copy.copy(pair("gpt2")[0])
    patched._tokenizer = object()
    with pytest.raises(LoadError, match="VLLM_USE_FASTOKENS"):
        wrap(patched)
