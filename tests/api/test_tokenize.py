"""The tokenize routes of llama.cpp, Text Embeddings Inference and SGLang."""

import json

import pytest
from hypothesis import given, settings

from tests.model.writers import tiny_gguf
from tests.serving import serve
from tests.support import data, folder, load, reference, tricky_text

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def bert():
    with serve(folder("bert")) as server:
        yield server


@pytest.mark.parametrize("name", ["tokenize", "tokenize_pieces", "apply_template"])
def test_the_answer_equals_llama_cpps(smollm2, name):
    capture = json.loads(data("wire", "llama.cpp", f"{name}.json").read_text())
    assert smollm2.post(capture["path"], json=capture["request"]).json() == capture["response"]


def test_llama_cpps_body_adds_special_tokens_only_if_asked(bert):
    def tokens(**options):
        return bert.post("/tokenize", json={"content": "hello", **options}).json()

    assert tokens() == {"tokens": [7592]}
    assert tokens(add_special=True) == {"tokens": [101, 7592, 102]}
    assert tokens(content="") == {"tokens": []}


def test_llama_cpps_body_can_keep_a_marker_as_text(smollm2):
    body = {"content": "<|im_end|>"}
    assert smollm2.post("/tokenize", json=body).json()["tokens"] == [2]
    ids = smollm2.post("/tokenize", json=body | {"parse_special": False}).json()["tokens"]
    assert 2 not in ids
    assert load("smollm2").decode(ids) == "<|im_end|>"


def test_a_bos_that_the_template_writes_is_not_added_again(tmp_path):
    model = tiny_gguf(tmp_path / "model.gguf", add_bos_token=True)
    with serve(model, "--chat-template", "{{ bos_token }}{{ messages[0].content }}") as server:
        text = server.post("/apply-template", json={"messages": CHAT}).json()["prompt"]
        for body in (
            {"content": text, "add_special": True},
            {"messages": CHAT},
            {"messages": CHAT, "add_special_tokens": True},
        ):
            assert server.post("/tokenize", json=body).json()["tokens"] == [257, *b"Hi"]


def test_teis_answer_is_nested_and_counts_bytes(bert):
    assert bert.post("/tokenize", json={"inputs": "Café ok"}).json() == [
        [
            {"id": 101, "text": "[CLS]", "special": True, "start": None, "stop": None},
            {"id": 7668, "text": "Café", "special": False, "start": 0, "stop": 5},
            {"id": 7929, "text": "ok", "special": False, "start": 6, "stop": 8},
            {"id": 102, "text": "[SEP]", "special": True, "start": None, "stop": None},
        ]
    ]


@settings(max_examples=40)
@given(tricky_text(), tricky_text())
def test_each_of_teis_tokens_is_the_bytes_that_it_spans(bert, first, second):
    body = {"inputs": [first, second], "add_special_tokens": False}
    for text, tokens in zip(body["inputs"], bert.post("/tokenize", json=body).json(), strict=True):
        expected = reference("bert").encode(text, add_special_tokens=False).ids
        assert [token["id"] for token in tokens] == list(expected)
        for token in tokens:
            assert text.encode()[token["start"] : token["stop"]].decode() == token["text"]


def test_decode_always_gives_a_list(bert):
    ids = [101, 7592, 102]
    assert bert.post("/decode", json={"ids": ids}).json() == ["hello"]
    body = {"ids": [ids, [7929]], "skip_special_tokens": False}
    assert bert.post("/decode", json=body).json() == ["[CLS] hello [SEP]", "ok"]


def test_sglangs_answers_are_nested_as_its_requests_are(bert):
    flat = bert.post("/v1/tokenize", json={"prompt": "hello"}).json()
    nested = bert.post("/v1/tokenize", json={"prompt": ["hello", "ok ok"]}).json()
    assert (flat["tokens"], flat["count"]) == ([101, 7592, 102], 3)
    assert nested["count"] == [3, 4]
    assert bert.post("/v1/detokenize", json=flat).json() == {"text": "hello"}
    assert bert.post("/v1/detokenize", json=nested).json() == {"text": ["hello", "ok ok"]}


def test_an_error_has_the_shape_of_the_routes_own_server(bert):
    tei = bert.post("/decode", json={"ids": [10**6]})
    assert (tei.status_code, tei.json()["error_type"]) == (400, "validation")
    assert "1000000" in tei.json()["error"].replace(",", "")
    sglang = bert.post("/v1/detokenize", json={"tokens": [10**6]}).json()
    assert (sglang["object"], sglang["code"], sglang["param"]) == ("error", 400, "tokens")


def test_a_named_prompt_is_refused(bert):
    response = bert.post("/tokenize", json={"inputs": "a", "prompt_name": "query"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt_name")
