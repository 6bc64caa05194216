"""Embeddings and scores from real weights, and what sentence-transformers gives for the same."""

import pytest

from tests.support import HUB

EMBEDDER = HUB["minilm"]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has 3.5 million registered inhabitants.",
    "Café 你好 🦉",
    "Berlin is known for its museums.",
    "The river runs past the old mill, and on to the sea. " * 60,
]


def check_embeddings(front, tolerance, pooling="mean"):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(EMBEDDER)
    model[1].pooling_mode = pooling
    options = {"truncate_prompt_tokens": model.max_seq_length}
    reply = front.client.embeddings.create(model="", input=TEXTS, extra_body=options)
    for item, expected in zip(reply.data, model.encode(TEXTS).tolist(), strict=True):
        assert item.embedding == pytest.approx(expected, abs=tolerance)


def scores_of(front):
    response = front.server.post("/v1/rerank", json={"query": QUERY, "documents": TEXTS})
    assert response.status_code == 200, response.text
    results = sorted(response.json()["results"], key=lambda result: result["index"])
    return [result["relevance_score"] for result in results]


def reference_scores(max_length=512):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(RERANKER, max_length=max_length)
    return model.predict([(QUERY, text) for text in TEXTS]).tolist()
