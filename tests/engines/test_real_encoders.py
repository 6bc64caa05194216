"""Embeddings and reranking against sentence-transformers, on the local engine and on llama.cpp."""

from contextlib import contextmanager
from functools import partial

import openai
import pytest

from tests.engines import encoders
from tests.engines.encoders import EMBEDDER, RERANKER, check_embeddings, check_scores, refusal
from tests.engines.llama import llama_server, write_bert_gguf, write_gguf
from tests.engines.serving import Front, free_port
from tests.serving import serve

pytestmark = pytest.mark.full
MEAN = ("--embedding", "--pooling", "mean")


@contextmanager
def on_local(model):
    with serve(model, "--engine", "local") as server:
        yield Front(server)


@pytest.fixture
def on_llama_cpp(tmp_path):
    @contextmanager
    def start(model, *flags, write=write_bert_gguf):
        write(tmp_path / "m.gguf", model)
        port = free_port()
        engine = ("--engine", "llama.cpp", "--engine-url", f"http://127.0.0.1:{port}")
        with llama_server(tmp_path / "m.gguf", port, *flags), serve(model, *engine) as server:
            yield Front(server)

    return start


def test_local_vectors_of_a_real_model():
    with on_local(EMBEDDER) as front:
        check_embeddings(front, EMBEDDER, 1e-5)
        with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
            front.complete("a")


def test_local_scores_of_a_real_model():
    with on_local(RERANKER) as front:
        check_scores(front, RERANKER, 1e-3)


@pytest.mark.parametrize(
    "build",
    [
        partial(
            encoders.tiny_embedder,
            pooling=("mean", "max"),
            include_prompt=False,
            dense=True,
            normalize=True,
        ),
        encoders.tiny_chat_embedder,
        encoders.tiny_static_embedder,
    ],
    ids=["every setting", "template", "static"],
)
def test_local_vectors_follow_the_models_files(build, tmp_path):
    with on_local(build(tmp_path)) as front:
        check_embeddings(front, tmp_path, 1e-4)


@pytest.mark.parametrize("head", ["ForCausalLM", "ForSequenceClassification"])
def test_local_scores_of_a_chat_model(head, tmp_path):
    with on_local(encoders.tiny_chat_reranker(tmp_path, head)) as front:
        check_scores(front, tmp_path, 1e-4)


def test_llama_cpps_vectors_of_a_real_model(on_llama_cpp):
    with on_llama_cpp(EMBEDDER, *MEAN) as front:
        check_embeddings(front, EMBEDDER, 1e-3)


def test_llama_cpps_vectors_follow_the_models_files(on_llama_cpp, tmp_path):
    with on_llama_cpp(encoders.tiny_embedder(tmp_path), *MEAN) as front:
        check_embeddings(front, tmp_path, 1e-2)


def test_llama_cpp_that_reranks_gives_no_vectors(on_llama_cpp):
    with on_llama_cpp(EMBEDDER, "--embedding", "--reranking") as front:
        assert "--reranking" in refusal(front, "embeddings")


def test_llama_cpp_is_refused_a_reranker_with_token_types(on_llama_cpp):
    with on_llama_cpp(RERANKER, "--reranking") as front:
        assert "token types" in refusal(front, "rerank")


def test_llama_cpps_scores_of_xlm_r(on_llama_cpp, tmp_path):
    with on_llama_cpp(encoders.tiny_reranker(tmp_path), "--reranking") as front:
        check_scores(front, tmp_path, 2e-2)


def test_llama_cpps_scores_of_a_chat_model(on_llama_cpp, tmp_path):
    with on_llama_cpp(encoders.tiny_chat_reranker(tmp_path), write=write_gguf) as front:
        check_scores(front, tmp_path, 5e-2)
