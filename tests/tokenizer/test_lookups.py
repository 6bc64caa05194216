import pytest

from tests.support import data, load
from tokenlane import InvalidInput


@pytest.mark.parametrize(
    ("name", "token", "token_id"),
    [
        ("smollm2", "<|im_end|>", 2),
        ("gpt2", "Ġthe", 262),
        ("bert", "##ing", 2075),
        ("t5", "▁the", 8),
    ],
)
def test_tokens_go_by_the_vocabularys_spelling(name, token, token_id):
    assert load(name).token_id(token) == token_id
    assert load(name).token(token_id) == token
    assert load(name).token_id("not one token") is None


def test_bad_lookups_are_refused():
    with pytest.raises(InvalidInput, match="from 0 to 50256"):
        load("gpt2").token(50257)
    with pytest.raises(InvalidInput, match="token must be a string"):
        load("gpt2").token_id(5)


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("smollm2", (1, 2, 2)),
        ("gpt2", (50256, 50256, None)),
        ("minilm", (None, None, 0)),
        ("xlm-roberta", (0, 2, 1)),
    ],
)
def test_named_ids(name, ids):
    tok = load(name)
    assert (tok.bos_token_id, tok.eos_token_id, tok.pad_token_id) == ids


def test_count_leaves_out_bos_and_eos():
    assert (load("bert").count("an owl"), load("bert").count("")) == (2, 0)


def test_chunks_from_splitters_fit_the_embedder():
    import semchunk
    from langchain_text_splitters import RecursiveCharacterTextSplitter

    tok = load("minilm")
    text = max(data("text").glob("*"), key=lambda path: path.stat().st_size).read_text()[:20_000]
    splitter = RecursiveCharacterTextSplitter(
        chunk_size=62, chunk_overlap=0, length_function=tok.count
    )
    for chunks in (semchunk.chunkerify(tok.count, 62)(text), splitter.split_text(text)):
        assert 48 < max(map(len, tok.encode_batch(chunks))) <= 64
        assert "".join("".join(chunks).split()) == "".join(text.split())
