import copy
import itertools
import pickle
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import BACKENDS, ON_TOKENIZERS_1, folder, load, needs_transformers
from tokenlane import InvalidInput, LoadError, Tokenizer
from tokenlane.tokenizer import tokenizer as module

TEXT = "lamp " * 250
BATCH = [TEXT, "owl 🦉 " * 40, ""]
IDS = list(range(300, 500))
OPERATIONS = [
    lambda tok, i: tok.encode(TEXT, max_length=8),
    lambda tok, i: tok.encode(TEXT),
    lambda tok, i: tok.encode(TEXT, max_length=5 + i if i % 2 else None),
    lambda tok, i: tok.encode_batch(BATCH, max_length=8),
    lambda tok, i: tok.encode_batch(BATCH),
    lambda tok, i: tok.encode_batch(BATCH, max_length=5 + i if i % 2 else None),
    lambda tok, i: tok.decode(IDS),
    lambda tok, i: tok.decode_batch([IDS, IDS[:i]]),
]


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("eager_switching")
@pytest.mark.parametrize("backend", BACKENDS)
def test_all_64_pairs_of_operations_give_their_serial_results(backend):
    tok, together = load("gpt2", backend), threading.Barrier(4, timeout=60)

    def repeat(operation):
        return [operation(tok, i) for i in range(12)]

    def race(operation):
        together.wait()
        return repeat(operation)

    serial = {operation: repeat(operation) for operation in OPERATIONS}
    assert [len(serial[operation][0]) for operation in OPERATIONS[:2]] == [8, 252]
    with ThreadPoolExecutor(4) as threads:
        for pair in itertools.product(OPERATIONS, repeat=2):
            assert list(threads.map(race, pair * 2)) == [serial[op] for op in pair * 2]


def test_lazy_loads_once_under_threads(monkeypatch):
    loads, real = [], module.load_model
    monkeypatch.setattr(module, "load_model", lambda *args: loads.append(1) or real(*args))
    tok = Tokenizer.load(folder("gpt2"), lazy=True)
    assert not loads
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(tok.encode, ["Hello"] * 8)) == [[15496]] * 8
    assert loads == [1]


def test_lazy_load_fails_at_first_use(tmp_path):
    tok = Tokenizer.load(tmp_path, lazy=True)
    with pytest.raises(LoadError, match=r"tokenizer\.json"):
        tok.encode("a")


def test_pickle_needs_no_files(tmp_path):
    shutil.copytree(folder("t5"), tmp_path / "model")
    stored = pickle.dumps(Tokenizer.load(tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    tok = pickle.loads(stored)
    assert (tok.encode("one two"), tok.end_ids) == ([80, 192, 1], {1})


def test_lazy_tokenizer_pickles_unloaded():
    stored = pickle.dumps(Tokenizer.load(folder("gpt2"), lazy=True))
    assert len(stored) < 1000
    assert pickle.loads(stored).encode("Hello") == [15496]


def test_a_copy_is_the_same_object_and_nothing_can_be_set():
    tok = load("gpt2")
    assert copy.copy(tok) is copy.deepcopy(tok) is tok
    with pytest.raises(AttributeError):
        tok.truncation_side = "left"


def test_adding_tokens_leaves_the_original_alone():
    tok = load("gpt2")
    more = tok.with_added_tokens(["<a>"]).with_added_tokens(["<b>", "the"], special=False)
    assert more.encode("<a><b>the") == [50257, 50258, 1169]
    assert more.decode([50257, 50258], skip_special_tokens=True) == "<b>"
    assert (tok.vocab_size, more.vocab_size) == (50257, 50259)
    assert tok.encode("<a>") == [27, 64, 29]


def test_backend_choices_that_cannot_work_say_so():
    with pytest.raises(InvalidInput, match="auto, tokenizers, fastokens"):
        Tokenizer.load(folder("gpt2"), backend="tiktoken")
    with pytest.raises(LoadError, match='backend="auto"'):
        Tokenizer.load(folder("bert"), backend="fastokens")


def test_auto_picks_the_fastest_exact_backend():
    plain = "tokenizers-1" if ON_TOKENIZERS_1 else "tokenizers-0"
    expected = ["fastokens" if "fastokens" in BACKENDS else plain, plain]
    assert [load("gpt2").backend, load("bert").backend] == expected


@needs_transformers
def test_from_transformers_follows_the_object_not_the_file():
    from transformers import AutoTokenizer

    host = AutoTokenizer.from_pretrained(folder("smollm2"))
    host.add_tokens(["<note>"])
    host("leaves truncation on in the backend", truncation=True, max_length=2)
    tok = Tokenizer.from_transformers(host)
    assert tok.encode("a  1<note>") == host.encode("a  1<note>")
    assert tok.encode("a  1") != load("smollm2").encode("a  1")
    assert tok.end_ids == {2}


@needs_transformers
def test_an_added_token_that_would_share_an_id_is_refused():
    from transformers import CLIPTokenizer

    host = CLIPTokenizer()
    host.add_tokens(["owls"])
    with pytest.raises(LoadError, match="skips ids"):
        Tokenizer.from_transformers(host)
