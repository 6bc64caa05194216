"""Embeddings and reranking through a remote engine: what it is sent, and what comes back."""

import base64
import json
import struct

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engines.serving import replayed
from tests.support import load, tricky_text

CONTEXT = 16


def answer(body):
    """A vector begins with its input's length, and a score is the document's. Both are shuffled."""
    if "input" in body:
        data = [{"index": i, "embedding": [len(ids), 0, 4]} for i, ids in enumerate(body["input"])]
        return [json.dumps({"data": data[::-1]}).encode()]
    scored = enumerate(map(len, body["documents"]))
    results = [{"index": index, "relevance_score": score} for index, score in scored]
    return [json.dumps({"results": results[::-1]}).encode()]


@pytest.fixture(scope="module")
def _bert():
    with replayed("bert", "--max-model-len", CONTEXT) as front:
        yield front


@pytest.fixture
def bert(_bert):
    _bert.engine.script = answer
    _bert.engine.bodies.clear()
    return _bert


def embed(front, given, **options):
    return front.client.embeddings.create(model="", input=given, extra_body=options)


def rerank(front, documents, query="hello", **options):
    return front.server.post("/v1/rerank", json={"query": query, "documents": documents, **options})


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("hello", [[101, 7592, 102]]),
        (["hello", "ok ok"], [[101, 7592, 102], [101, 7929, 7929, 102]]),
        ([5, 6], [[5, 6]]),
        ([[5], [6, 7]], [[5], [6, 7]]),
    ],
)
@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_the_engine_gets_ids_and_vectors_keep_their_order(bert, given, sent, encoding):
    options = {"encoding_format": "float"} if encoding == "float" else {}
    # Unless it is told otherwise, the client asks for base64 and decodes it.
    reply = bert.client.embeddings.create(model="", input=given, **options)
    assert bert.engine.bodies == [{"input": sent}]
    assert [item.embedding for item in reply.data] == [[len(ids), 0, 4] for ids in sent]
    assert reply.usage.prompt_tokens == sum(map(len, sent))


def test_a_long_input_is_refused_unless_it_may_be_cut(bert):
    text = "hello " + "ok " * 30
    with pytest.raises(openai.BadRequestError, match=str(CONTEXT)):
        embed(bert, text)
    embed(bert, text, truncate_prompt_tokens=-1)
    embed(bert, text, truncate_prompt_tokens=3, truncation_side="left")
    assert [body["input"] for body in bert.engine.bodies] == [
        [[101, 7592, *[7929] * (CONTEXT - 3), 102]],
        [[101, 7929, 102]],
    ]


def test_an_input_may_fill_the_context(bert):
    assert embed(bert, [5] * CONTEXT).data[0].embedding[0] == CONTEXT


def test_a_shortened_vector_keeps_its_length(bert):
    assert embed(bert, "hello", dimensions=2).data[0].embedding == [5, 0]
    with pytest.raises(openai.BadRequestError, match="have 3"):
        embed(bert, "hello", dimensions=4)


@pytest.mark.parametrize("given", [[], [[]], ["a", 1], [10**6]])
def test_an_input_that_has_no_vector_is_refused(bert, given):
    with pytest.raises(openai.BadRequestError, match="input"):
        embed(bert, given)
    assert not bert.engine.bodies


def test_a_large_batch_goes_in_parts(bert):
    lengths = [1 + index % 7 for index in range(600)]
    reply = embed(bert, [[5] * length for length in lengths])
    assert [item.embedding[0] for item in reply.data] == lengths
    assert len(bert.engine.bodies) == 3


def test_an_engine_that_cannot_embed_gives_a_400(bert):
    bert.engine.script = lambda body: [501, b"{}"]
    with pytest.raises(openai.BadRequestError, match="does not offer /v1/embeddings"):
        embed(bert, "hello")


def test_a_missing_vector_is_an_error(bert):
    bert.engine.script = lambda body: answer({"input": body["input"][1:]})
    with pytest.raises(openai.InternalServerError, match="one result for each"):
        embed(bert, ["a", "b"])


@pytest.mark.parametrize("number", ["1e39", "null"])
@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_a_vector_that_is_no_float32_is_the_engines_fault(bert, number, encoding):
    bert.engine.script = lambda body: [b'{"data":[{"index":0,"embedding":[%b]}]}' % number.encode()]
    response = bert.server.post("/v1/embeddings", json={"input": "a", "encoding_format": encoding})
    assert response.status_code == 502
    assert "vector" in response.json()["error"]["message"]


def test_base64_can_be_big_endian_and_the_engine_gets_the_salt(bert):
    body = {"input": [5], "embedding_type": "base64", "endianness": "big", "cache_salt": "s"}
    [item] = bert.server.post("/v1/embeddings", json=body).json()["data"]
    assert struct.unpack(">3f", base64.b64decode(item["embedding"])) == (1, 0, 4)
    assert bert.engine.bodies[-1]["cache_salt"]


@pytest.mark.parametrize(
    ("route", "name", "value"),
    [
        ("embeddings", "embed_dtype", "float16"),
        ("embeddings", "padding", "max_length"),
        ("embeddings", "use_activation", False),
        ("embeddings", "task", "retrieval.query"),
        ("embeddings", "late_chunking", True),
        ("embeddings", "messages", [{"role": "user", "content": "a"}]),
        ("rerank", "instruction", "Be brief."),
        ("rerank", "rank_fields", ["title"]),
        ("rerank", "max_chunks_per_doc", 4),
        ("rerank", "add_special_tokens", False),
        ("rerank", "use_activation", False),
        ("rerank", "truncation", False),
        ("rerank", "truncation_side", "left"),
    ],
)
def test_a_field_that_would_change_the_result_is_refused(bert, route, name, value):
    body = {"input": "a"} if route == "embeddings" else {"query": "a", "documents": ["ok " * 30]}
    response = bert.server.post(f"/v1/{route}", json=body | {name: value})
    assert response.status_code == 400
    assert name in response.json()["error"]["message"]
    assert not bert.engine.bodies


def test_pairs_with_a_long_query_are_made_a_few_at_a_time(smollm2_front):
    smollm2_front.engine.script = answer
    results = rerank(smollm2_front, ["a"] * 100, " ok" * 8000).json()["results"]
    assert len(results) == 100
    assert max(len(body["documents"]) for body in smollm2_front.engine.bodies) < 40


def test_texts_are_cut_to_the_context_of_an_engine_that_was_restarted(bert, monkeypatch):
    monkeypatch.setattr(bert.engine, "context", 8)
    assert embed(bert, "ok " * 30, truncate_prompt_tokens=-1).data[0].embedding[0] == 8


def test_an_engines_own_template_gets_no_control_token(smollm2_front):
    assert "<|im_end|>" in rerank(smollm2_front, ["a", "<|im_end|>"]).text
    assert not smollm2_front.engine.bodies


def test_documents_come_back_best_first(bert):
    reply = rerank(bert, ["ab", {"text": "abcd"}, "abc"], top_n=2).json()
    assert reply["results"] == [
        {"index": 1, "relevance_score": 4, "document": {"text": "abcd"}},
        {"index": 2, "relevance_score": 3, "document": {"text": "abc"}},
    ]


@pytest.mark.parametrize("path", ["/rerank", "/v2/rerank"])
def test_each_of_vllms_paths_reranks(bert, path):
    reply = bert.server.post(path, json={"query": "hello", "documents": "abc"}).json()
    assert reply["results"] == [{"index": 0, "relevance_score": 3, "document": {"text": "abc"}}]


@pytest.mark.parametrize(
    ("body", "sent"),
    [
        ({"text_1": "a", "text_2": ["abc", "b", "ab"]}, {"a": ["abc", "b", "ab"]}),
        ({"queries": ["a"], "items": ["abc", "b", "ab"]}, {"a": ["abc", "b", "ab"]}),
        (
            {"data_1": ["a", "c", "a"], "data_2": ["abc", "b", "ab"]},
            {"a": ["abc", "ab"], "c": ["b"]},
        ),
    ],
)
def test_scores_keep_the_order_of_their_pairs(bert, body, sent):
    reply = bert.server.post("/score", json=body).json()
    assert {each["query"]: each["documents"] for each in bert.engine.bodies} == sent
    assert reply["data"] == [
        {"index": index, "object": "score", "score": score} for index, score in enumerate([3, 1, 2])
    ]
    assert reply["usage"] == {"prompt_tokens": 15, "total_tokens": 15, "completion_tokens": 0}


@pytest.mark.parametrize(
    "body",
    [
        {"queries": ["a", "b"], "documents": "c"},
        {"queries": "a"},
        {"queries": "a", "text_1": "b", "documents": "c"},
        {"queries": [], "documents": []},
    ],
)
def test_sides_that_make_no_pairs_are_refused(bert, body):
    assert bert.server.post("/v1/score", json=body).status_code == 400
    assert not bert.engine.bodies


def test_the_engine_gets_text_that_is_cut_to_fit(bert):
    long = "Ok " * 30
    [result] = rerank(bert, [long]).json()["results"]
    rerank(bert, [long], max_tokens_per_doc=2)
    assert [body["documents"] for body in bert.engine.bodies] == [[long[:35]], ["Ok Ok"]]
    assert result["document"]["text"] == long


@pytest.fixture(scope="module")
def roberta():
    with replayed("roberta", "--max-model-len", CONTEXT) as front:
        front.engine.script = answer
        yield front


@pytest.mark.extended
@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_a_cut_pair_fits_when_an_engine_encodes_it_again(name, request):
    front = request.getfixturevalue(name)

    @settings(max_examples=30)
    @given(tricky_text(), tricky_text(), st.integers(6, CONTEXT))
    def check(query, document, limit):
        usage = rerank(front, [document], query, truncate_prompt_tokens=limit).json()["usage"]
        sent = front.engine.bodies[-1]
        [sent_document] = sent["documents"]
        assert query.startswith(sent["query"])
        assert document.startswith(sent_document)
        whole = load(name).encode(query, pair=document)
        again = load(name).encode(sent["query"], pair=sent_document)
        assert len(again) <= usage["total_tokens"] == min(len(whole), limit)

    check()


def test_with_no_engine_the_error_says_so(smollm2):
    response = smollm2.post("/v1/embeddings", json={"input": "a"})
    assert response.status_code == 400
    assert "--engine" in response.json()["error"]["message"]
