"""Engines as a user writes them from the manual, with no base class."""

import json
import math
import sys
import time

import httpx

from tokenlane import EngineError, Step

CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
NATIVE_CALL = f"<tool_call>\n{CALL}\n</tool_call>"
WRONG_CALL = NATIVE_CALL.replace("Oslo", "Rome")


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


class Obedient:
    """It says the first of its replies that the grammar allows."""

    async def start(self, tokenizer):
        self.tokenizer = tokenizer

    async def generate(self, prompt, sampling):
        for text in (WRONG_CALL, NATIVE_CALL, f"[{CALL}]"):
            ids = self.tokenizer.encode(f"{text}<|im_end|>")
            if not sampling.grammar or all(map(sampling.grammar.copy().accept, ids)):
                yield Step(ids, finish_reason="stop")
                return

    async def close(self):
        pass


class TakesSchemas(Obedient):
    call_grammar = "json_schema"


class Misspelled(Obedient):
    call_grammar = "ebnf"


class Endless:
    """It repeats its prompt in each step, and gives each id an impossible logprob."""

    async def start(self, tokenizer):
        return 10**8

    async def generate(self, prompt, sampling):
        scores = [[(token_id, -math.inf), (0, math.nan)] for token_id in prompt.ids]
        step = Step(list(prompt.ids), () if sampling.logprobs is None else scores)
        count = 0
        try:
            while count < 100_000:
                count += 1
                last_step_time = time.monotonic()
                yield step
        finally:
            idle = time.monotonic() - last_step_time
            print(f"Endless gave {count} steps, and then stood for {idle} s", file=sys.stderr)

    async def close(self):
        pass


class Keyed(Endless):
    def __init__(self, api_key=None):
        self.api_key = api_key


class Indiscreet(Endless):
    """Its errors repeat what it was given, as those of HTTP libraries do."""

    def __init__(self, url, api_key):
        self.cause = f"Cannot reach {url} with {api_key}"
        if "unmade" in url:
            raise ValueError(self.cause)

    async def generate(self, prompt, sampling):
        yield Step(prompt.ids)
        raise RuntimeError(self.cause)

    async def probe(self):
        raise EngineError(self.cause)

    async def embed(self, prompts, adapter, headers):
        raise RuntimeError("It failed.") from OSError(self.cause)
