import numpy as np
import pytest

from tests.model.writers import write_folder
from tests.support import load
from tokenlane import Detokenizer, InvalidInput, LoadError, Tokenizer
from tokenlane.tokenizer.checks import check_list
from tokenlane.tokenizer.cuts import Cuts
from tokenlane.tokenizer.tokenizer import core_of


def test_an_array_of_no_dimensions_is_no_list_of_ids():
    with pytest.raises(InvalidInput, match="must be a list"):
        load("gpt2").decode(np.array(1))


def test_an_array_gives_python_numbers():
    assert list(map(type, check_list(np.array([1, 2]), "ids", "ids"))) == [int, int]


def test_offsets_leave_out_the_special_tokens_on_request():
    tok = load("bert")
    ids, spans = tok.encode_with_offsets("an owl")
    assert tok.encode_with_offsets("an owl", add_special_tokens=False) == (ids[1:-1], spans[1:-1])


@pytest.mark.parametrize(("splits", "cut"), [(True, 2), (False, None)])
def test_a_text_can_be_cut_only_where_metaspace_splits_it(tmp_path, splits, cut):
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    model = {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0.0], ["▁an▁owl", -1.0]]}
    files = {"model": model, "pre_tokenizer": metaspace | {"split": splits}, "decoder": metaspace}
    tok = Tokenizer.load(write_folder(tmp_path, {"tokenizer.json": files | {"version": "1.0"}}))
    assert Cuts(core_of(tok).pipeline).find("an owl", 0, 6) == cut


def test_what_is_no_token_or_no_tokenizer_is_refused():
    with pytest.raises(InvalidInput, match=r"tokens\[1\] is empty"):
        load("gpt2").with_added_tokens(["<a>", ""])
    with pytest.raises(InvalidInput, match="Tokenizer"):
        Detokenizer("gpt2")
    with pytest.raises(TypeError, match=r"Tokenizer\.load"):
        Tokenizer()


def test_a_missing_file_is_not_looked_for_on_the_hub(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(LoadError, match="is no file or folder, and no hub id"):
        Tokenizer.load("missing.gguf")
