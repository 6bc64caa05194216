"""A user's engine declares what it can do, and is refused the rest by name."""

import pytest

from tests.serving import serve
from tests.support import folder
from tokenlane import EngineError, InvalidInput, Step

COMPLETION = {"prompt": [5, 6], "max_tokens": 1}
TOOL = {"type": "function", "function": {"name": "f"}}


class Plain:
    async def start(self, tokenizer):
        return 512

    async def generate(self, prompt, sampling):
        if sampling.grammar:
            raise InvalidInput(f"{sampling.grammar.kind}: {sampling.grammar.source[:8]}")
        yield Step([7], finish_reason="length")

    async def close(self):
        pass


class Able(Plain):
    call_grammar = "gbnf"
    scores_prompts = True
    adapters = ("poet",)

    def check_request(self, prompt, sampling):
        if sampling.priority:
            raise InvalidInput("There is no queue.", param="priority")

    async def probe(self):
        raise EngineError("It is warming up.")

    async def generate(self, prompt, sampling):
        async for step in super().generate(prompt, sampling):
            ids = [8] if sampling.adapter == "poet" else step.ids
            yield step._replace(ids=ids, cached_tokens=1, prompt_logprobs=[[(6, -0.5)]])

    async def embed(self, prompts, adapter, headers):
        return [[len(ids)] for ids in prompts]


@pytest.fixture(scope="module")
def servers():
    flags = ("--reply-format", "hermes", "--chat-template", "{{ tools }}{{ messages[0].content }}")
    with (
        serve(folder("smollm2"), "--engine", f"{__name__}:Plain", *flags) as plain,
        serve(folder("smollm2"), "--engine", f"{__name__}:Able", *flags) as able,
    ):
        yield plain, able


def ask(servers, path, **body):
    return [server.post(path, json=body).json() for server in servers]


def test_calls_come_in_the_declared_notation(servers):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": [TOOL]}
    answers = ask(servers, "/v1/chat/completions", **chat, tool_choice="required")
    assert [each["error"]["message"] for each in answers] == ["lark: start: r", "gbnf: root ::="]


def test_a_prompts_logprobs(servers):
    plain, able = ask(servers, "/v1/completions", **COMPLETION, prompt_logprobs=0)
    assert plain["error"]["param"] == "prompt_logprobs"
    assert able["choices"][0]["prompt_logprobs"][1]["6"]["logprob"] == -0.5
    assert able["usage"]["prompt_tokens_details"] == {"cached_tokens": 1}


def test_adapters(servers):
    plain, able = ask(servers, "/v1/completions", **COMPLETION, model="poet", return_token_ids=True)
    assert (plain["error"]["code"], able["choices"][0]["token_ids"]) == (404, [8])


def test_its_own_refusals(servers):
    plain, able = ask(servers, "/v1/completions", **COMPLETION, priority=1)
    assert (plain["choices"][0]["finish_reason"], able["error"]["param"]) == ("length", "priority")


def test_embeddings(servers):
    plain, able = ask(servers, "/v1/embeddings", input=[5, 6])
    assert "cannot do embeddings" in plain["error"]["message"]
    assert able["data"][0]["embedding"] == [2]


def test_readiness_keeps_the_context_that_start_gave(servers):
    assert [server.get("/ready").status_code for server in servers] == [200, 503]
    assert servers[0].get("/v1/models").json()["data"][0]["max_model_len"] == 512
