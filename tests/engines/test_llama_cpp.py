"""A real llama-server, with real weights."""

import json
from collections import Counter

import httpx
import jsonschema
import openai
import pytest

from tests.engines.llama import llama_server, write_gguf, write_lora_gguf
from tests.engines.proofs import GREEDY, SIGNS_OF_CALLS, Proofs
from tests.engines.serving import QUESTION, Front, eventually, free_port
from tests.generation.puppet import inside_a_tool
from tests.reply.replies import template_holding
from tests.serving import NO_REUSE, serve
from tests.support import HUB, data

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama") / "smollm2.gguf"
    write_gguf(path)
    yield path
    path.unlink()


def in_front(model, port):
    flags = ("--engine", "llama.cpp", "--engine-url", f"http://127.0.0.1:{port}")
    return serve(model, *flags, "--trust-request-chat-template")


class TestSmolLM2(Proofs):
    scores_prompts = False

    @pytest.fixture(scope="class")
    @staticmethod
    def llama(gguf):
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        with (
            llama_server(gguf, port),
            httpx.Client(base_url=url, timeout=120, headers=NO_REUSE) as client,
        ):
            yield client

    @pytest.fixture(scope="class")
    @staticmethod
    def front(llama):
        with in_front(HUB["smollm2"], llama.base_url.port) as server:
            yield Front(server)

    @pytest.fixture(scope="class")
    @staticmethod
    def own_reply(llama):
        reply = llama.post("/v1/chat/completions", json={"messages": QUESTION, **GREEDY})
        return reply.json()["choices"][0]["message"]["content"]

    def test_streamed_ids_are_those_that_it_gives_unstreamed(self, front, llama):
        options = {"temperature": 0, "return_token_ids": True, "max_tokens": 9}
        [choice] = front.complete("你好世界" * 8, **options).choices
        body = {"prompt": choice.prompt_token_ids, "n_predict": 9, "return_tokens": True}
        theirs = llama.post("/completion", json=body | {"temperature": 0}).json()
        assert (choice.token_ids, choice.text) == (theirs["tokens"], theirs["content"])

    def test_an_id_that_it_does_not_score_has_a_null_logprob(self, front):
        options = {"temperature": 0, "max_tokens": 8, "logprobs": 0}
        scores = front.complete("你好世界" * 8, **options).choices[0].logprobs.token_logprobs
        assert None in scores
        assert all(-20 < score <= 0 for score in scores if score is not None)

    @pytest.mark.parametrize(
        "value",
        [
            {"type": "string", "pattern": r"^\d{5}$"},
            {"type": "string", "pattern": "^[a-z[\\]]{3}$"},
            {"type": "string", "maxLength": 2000},
            {"allOf": [{"type": "integer", "minimum": 700}, {"maximum": 709}]},
            {"$ref": "#/$defs/whole", "minimum": 700, "maximum": 709},
            {"anyOf": [{"type": "number"}], "exclusiveMinimum": 0.25, "maximum": 0.3},
        ],
    )
    def test_a_schema_that_its_own_converter_would_loosen_holds(self, front, value):
        schema = {"type": "object", "properties": {"v": value}, "required": ["v"]}
        schema["$defs"] = {"whole": {"type": "integer"}}
        named = {"name": "answer", "schema": schema, "strict": True}
        response_format = {"type": "json_schema", "json_schema": named}
        text = front.content(response_format=response_format, temperature=0, max_tokens=60)
        jsonschema.validate(json.loads(text), schema)

    def test_leaving_stops_its_work(self, front, llama):
        def is_busy():
            return any(slot["is_processing"] for slot in llama.get("/slots").json())

        with front.chat(stream=True, ignore_eos=True) as stream:
            next(stream)
            assert is_busy()
        eventually(lambda: not is_busy(), seconds=10)


def test_a_killed_server_fails_its_stream_and_serving_resumes(gguf):
    port = free_port()
    with llama_server(gguf, port) as process, in_front(gguf, port) as server:
        front = Front(server)
        stream = front.complete("Once", stream=True, ignore_eos=True, max_tokens=1500)
        next(stream)
        process.kill()
        with pytest.raises(openai.APIError, match="connection"):
            list(stream)
        process.wait()
        with pytest.raises(openai.InternalServerError):
            front.complete("One, two,")
        with llama_server(gguf, port):
            assert (
                front.complete("One, two,", temperature=0, max_tokens=1).choices[0].text == " three"
            )


def test_a_restart_with_a_larger_context_is_noticed(gguf):
    port = free_port()
    with llama_server(gguf, port, "-c", 256) as process, in_front(HUB["smollm2"], port) as server:
        front = Front(server)
        with pytest.raises(openai.BadRequestError, match="256"):
            front.complete([504] * 300, max_tokens=1)
        process.kill()
        process.wait()
        with llama_server(gguf, port, "-c", 512):
            assert front.complete([504] * 300, max_tokens=1).usage.prompt_tokens == 300


def test_only_the_adapter_that_a_request_names_is_used(gguf, tmp_path):
    port = free_port()
    flags = []
    for seed, name in enumerate("ab"):
        write_lora_gguf(tmp_path / f"{name}.gguf", seed)
        flags += ["--lora", tmp_path / f"{name}.gguf"]
    with llama_server(gguf, port, *flags), in_front(HUB["smollm2"], port) as server:

        def reply(model, count):
            body = {"model": model, "prompt": count * 12, "temperature": 0, "max_tokens": 4}
            return server.post("/v1/completions", json=body).json()["choices"][0]["text"]

        seen = {}
        # Another prompt comes between, since llama.cpp then keeps the last one aside for later.
        for model in ("", "a", "", "b", "a", "b", ""):
            for count in (" one two three four", " red green blue"):
                assert seen.setdefault((model, count), text := reply(model, count)) == text
    assert seen["", " one two three four"] == " one two three four"
    assert len({seen[model, " red green blue"] for model in ("", "a", "b")}) == 3


def test_its_own_stops_and_samplers_give_way_to_the_request(gguf):
    port = free_port()
    flags = ("--reverse-prompt", "three", "--mirostat", 2, "--mirostat-ent", 30)
    with llama_server(gguf, port, *flags), in_front(HUB["smollm2"], port) as server:
        reply = Front(server).complete("One, two,", temperature=2, top_k=1, max_tokens=3)
        assert reply.choices[0].text == " three, four"
        again = Front(server).complete("One, two,", max_tokens=1)
        assert again.usage.prompt_tokens_details.cached_tokens == again.usage.prompt_tokens - 1


@pytest.mark.slow
def test_slots_that_run_out_of_their_shared_context_say_so(gguf):
    port = free_port()
    with llama_server(gguf, port, "-c", 512), in_front(HUB["smollm2"], port) as server:
        body = {"prompt": [[504] * 450, [4461] * 450], "max_tokens": 40, "ignore_eos": True}
        response = server.post("/v1/completions", json=body)
    assert response.status_code == 503
    assert "slots share" in response.text


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_each_public_schema_is_enforced_or_refused_by_name(gguf):
    schemas = []
    for path in sorted(data("schemas", "json-schema-test-suite").glob("*.json")):
        schemas += [group["schema"] for group in json.loads(path.read_text())]
    for path in sorted(data("schemas", "kimi-vendor-verifier").glob("*.jsonl")):
        schemas += map(json.loads, path.read_text().splitlines())
    options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 48}
    options |= {"chat_template": template_holding(SIGNS_OF_CALLS["hermes"]), "temperature": 0}
    options |= {"messages": QUESTION, "truncate_prompt_tokens": 32}
    seen = Counter()
    port = free_port()
    with llama_server(gguf, port), in_front(HUB["smollm2"], port) as server:
        for schema in schemas:
            tool = inside_a_tool(schema)
            response = server.post("/v1/chat/completions", json=options | {"tools": [tool]})
            if response.is_error:
                assert "the tool 'f'" in response.text.lower(), schema
                seen[response.status_code] += 1
                continue
            [choice] = response.json()["choices"]
            seen[choice["finish_reason"]] += 1
            if choice["finish_reason"] == "tool_calls":
                arguments = json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])
                jsonschema.validate(arguments, tool["function"]["parameters"])
    print(seen)
    assert seen["tool_calls"] > 10 * seen[502]


def test_a_router_is_refused_at_start(gguf):
    port = free_port()
    with (
        llama_server(None, port, "--models-dir", gguf.parent),
        pytest.raises(AssertionError, match="is a router"),
        in_front(HUB["smollm2"], port),
    ):
        pass
