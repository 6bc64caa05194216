"""Engines as a user writes them from the manual, with no base class."""

import json

import httpx

from tokenlane import Step


class Forwarder:
    """It asks a `ReplayEngine`, and so enforces neither a grammar nor bad words by itself."""

    def __init__(self, url):
        self.client = httpx.AsyncClient(base_url=url)

    async def start(self, tokenizer):
        return None

    async def generate(self, prompt, sampling):
        biases = dict.fromkeys(sampling.logit_bias, -100)
        body = {
            "prompt": prompt.ids,
            "max_tokens": sampling.max_tokens,
            "logit_bias": biases or None,
        }
        if sampling.grammar:
            body["structured_outputs"] = {sampling.grammar.kind: sampling.grammar.source}
        answer = await self.client.post("/v1/completions", json=body)
        for line in filter(None, answer.text.splitlines()):
            [choice] = json.loads(line.removeprefix("data: "))["choices"]
            yield Step(choice["token_ids"], finish_reason=choice["finish_reason"])

    async def close(self):
        await self.client.aclose()
