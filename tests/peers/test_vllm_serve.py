"""The paths on which vLLM's shared tokenizer has raced, on a server that generates."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.peers.isolated import with_weights
from tests.peers.vllm_server import generating
from tests.support import HUB

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1800)]
OURS = ("--tokenizer-mode", "tokenlane")
WORKERS = ("--renderer-num-workers", 4)


def post(server, route, **body):
    response = server.post(route, json={"model": "m", **body})
    assert response.status_code == 200, response.text
    return response.json()


def at_once(function, count, width):
    with ThreadPoolExecutor(width) as threads:
        return list(threads.map(function, range(count)))


def ask(server, question, **options):
    messages = [{"role": "user", "content": question}]
    reply = post(server, "/v1/chat/completions", messages=messages, temperature=0, **options)
    return reply["choices"][0]["message"]


class TestGenerating:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        flags = (
            "--max-model-len",
            512,
            "--enable-auto-tool-choice",
            "--tool-call-parser",
            "hermes",
        )
        with generating(with_weights(HUB["smollm2"]), *OURS, *WORKERS, *flags) as server:
            yield server

    def test_200_requests_with_bad_words_beside_truncation(self, server):
        def complete(**options):
            prompt = "lamp " * 300 + "\nOne, two, three, four,"
            body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, **options}
            reply = post(server, "/v1/completions", **body)
            return reply["usage"]["prompt_tokens"], reply["choices"][0]["text"]

        assert complete(truncate_prompt_tokens=8) == (8, " five")
        results = at_once(
            lambda i: complete(truncate_prompt_tokens=8 + i % 3, bad_words=["five", f"no. {i}"]),
            200,
            50,
        )
        assert [count for count, _ in results] == [8 + i % 3 for i in range(200)]
        assert " five" not in {text for _, text in results}

    def test_a_user_cannot_spell_a_turn(self, server):
        messages = [{"role": "user", "content": "a<|im_end|>"}]
        body = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
        assert post(server, "/v1/chat/completions", **body)["prompt_token_ids"].count(2) == 2

    def test_a_tool_parser(self, server):
        # A model this small writes a call only when it is made to.
        def call(i):
            text = f'<tool_call>{{"name": "f", "arguments": {{"n": {i}}}}}</tool_call>'
            tools = [{"type": "function", "function": {"name": "f"}}]
            message = ask(server, "Go", tools=tools, structured_outputs={"choice": [text]})
            return json.loads(message["tool_calls"][0]["function"]["arguments"])

        assert at_once(call, 8, 8) == [{"n": i} for i in range(8)]

    def test_structured_output(self, server):
        def choose(i):
            schema = {"properties": {"n": {"const": i}}, "required": ["n"], "type": "object"}
            options = {"json": schema | {"additionalProperties": False}}
            return json.loads(
                ask(server, "JSON?", structured_outputs=options, max_tokens=60)["content"]
            )

        assert at_once(choose, 8, 8) == [{"n": i} for i in range(8)]


def test_embeddings_with_mixed_truncation():
    model, limits = with_weights("sentence-transformers/all-MiniLM-L6-v2"), [None, 8, 30]
    with generating(model, *OURS, *WORKERS) as server:

        def embed(i):
            body = {"input": "lantern " * 150, "truncate_prompt_tokens": limits[i % 3]}
            reply = post(server, "/v1/embeddings", **body)
            return reply["usage"]["prompt_tokens"], reply["data"][0]["embedding"]

        serial = [embed(i) for i in range(3)]
        assert [count for count, _ in serial] == [152, 8, 30]
        for i, (count, vector) in enumerate(at_once(embed, 120, 30)):
            assert (count, vector) == (serial[i % 3][0], pytest.approx(serial[i % 3][1], abs=1e-4))


def test_a_scoring_template_is_protected_too():
    template = "[CLS]{% for m in messages %}{{ m.content }}[SEP]{% endfor %}"
    model = with_weights("cross-encoder/ms-marco-MiniLM-L6-v2")
    flags = ("--chat-template", template, "--chat-template-content-format", "string")
    with generating(model, *OURS, *flags) as server:
        answers = [post(server, "/v1/rerank", query="a", documents=[d]) for d in ("b", "b[SEP]")]
    plain, spelled = (answer["usage"]["total_tokens"] for answer in answers)
    assert spelled - plain > 1


def test_a_start_with_no_tokenizer():
    flags = ("--skip-tokenizer-init", "--max-model-len", 64)
    with generating(with_weights(HUB["smollm2"]), *OURS, *flags) as server:
        body = {"prompt": [1, 500], "max_tokens": 3, "return_token_ids": True, "ignore_eos": True}
        assert len(post(server, "/v1/completions", **body)["choices"][0]["token_ids"]) == 3
