"""Embeddings and reranking with real weights, on the local engine and on llama.cpp."""

from contextlib import contextmanager

import openai
import pytest

from tests.engines.encoders import (
    EMBEDDER,
    QUERY,
    RERANKER,
    TEXTS,
    check_embeddings,
    reference_scores,
    scores_of,
)
from tests.engines.llama import llama_server, write_bert_gguf
from tests.engines.serving import Front, free_port
from tests.serving import serve

pytestmark = pytest.mark.full


@contextmanager
def on_llama_cpp(model, path, *flags):
    write_bert_gguf(path, model)
    port = free_port()
    engine = ("--engine", "llama.cpp", "--engine-url", f"http://127.0.0.1:{port}")
    with llama_server(path, port, *flags), serve(model, *engine) as server:
        yield Front(server)


def test_local_vectors_equal_sentence_transformers():
    with serve(EMBEDDER, "--engine", "local") as server:
        check_embeddings(Front(server), 1e-5)
        with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
            Front(server).complete("a")


def test_local_scores_equal_sentence_transformers():
    with serve(RERANKER, "--engine", "local") as server:
        assert scores_of(Front(server)) == pytest.approx(reference_scores(), abs=1e-3)


def test_llama_cpps_vectors_equal_sentence_transformers(tmp_path):
    with on_llama_cpp(EMBEDDER, tmp_path / "m.gguf", "--embedding", "--pooling", "mean") as front:
        check_embeddings(front, 1e-3)


def test_llama_cpps_scores_are_the_models_without_token_types(tmp_path):
    """llama.cpp gives both texts of a pair the type 0."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    pairs = AutoTokenizer.from_pretrained(RERANKER)(
        [QUERY] * len(TEXTS), TEXTS, truncation=True, padding=True, return_tensors="pt"
    )
    model = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    expected = model(pairs["input_ids"], pairs["attention_mask"]).logits.flatten().tolist()
    with on_llama_cpp(RERANKER, tmp_path / "m.gguf", "--reranking") as front:
        assert scores_of(front) == pytest.approx(expected, abs=0.05)
        assert "no token types" in front.server.log.read_text()
