"""What one sampled token costs, with stops and parsing on."""

import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.harness import Row, in_env, real_text
from tokenlane import Detokenizer, Prompt, ReplyStream, Tokenizer

STOPS = ["\nUser:", "Observation:", "###", "The End"]
PROMPT = "<|im_start|>assistant\n<think>\n"
TOOLS = [{"type": "function", "function": {"name": "save", "parameters": {"type": "object"}}}]
# The same format as "hermes", for transformers.
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|im_end|>"},
    },
}
SHORT_CALL = '<tool_call>\n{"name": "save", "arguments": {"text": "Paris"}}\n</tool_call>'
ROUNDS = 7
WINDOW = 2000


def run(model: Path) -> Iterable[Row]:
    for work, (ours, theirs) in in_env("beside", parse_replies, model).items():
        yield Row(work, ours, "transformers ResponseParser", theirs, "ns")
    for part in ("reasoning", "content", "arguments"):
        early, late = in_env("light", early_and_late, model, part)
        yield Row(f"Token 100,000 of {part}", late, "Token 100", early, "ns")
    ours, theirs = in_env("light", detokenize, model)
    yield Row("Detokenizer.push", ours, "tokenizers 1.0 DecodeStream", theirs, "ns")


def parse_replies(model: str) -> dict[str, list[float]]:
    """Both are fed one id at a time. transformers has no stop strings to look for."""
    from transformers import AutoTokenizer
    from transformers.utils.chat_parsing import ResponseParser

    tok, theirs, text = Tokenizer.load(model), AutoTokenizer.from_pretrained(model), _prose()
    call = json.dumps({"name": "save", "arguments": {"text": text[:1000]}}, ensure_ascii=False)
    reply = f"{text[1000:4000]}\n</think>\n\n{text[4000:6000]}\n<tool_call>\n{call}\n</tool_call>"
    replies = {
        "A token of reasoning, content and a call": reply,
        "A token of a short call, nearly all markup": f"</think>\n\n{SHORT_CALL}",
    }
    prefix = _encode(tok, PROMPT)
    return {
        work: _fastest(
            [[token_id] for token_id in _encode(tok, reply)],
            lambda: _reply(tok).push,
            lambda: ResponseParser(RESPONSE_TEMPLATE, prefix, tools=TOOLS, tokenizer=theirs).feed,
        )
        for work, reply in replies.items()
    }


def early_and_late(model: str, part: str) -> list[float]:
    """The same ids, after 100 ids of one part of a reply and after 100,000."""
    tok, text = Tokenizer.load(model), _prose()[:20_000]
    opener = "" if part == "reasoning" else "</think>"
    if part == "arguments":
        opener += '<tool_call>{"name": "save", "arguments": {"text": "'
        text = json.dumps(text.replace('"', ""), ensure_ascii=False)[1:-1]
    ids = _encode(tok, text)[:WINDOW]

    def after(count: int) -> Callable[[int], Any]:
        reply = _reply(tok)
        reply.push(_encode(tok, opener) + (ids * 50)[:count])
        assert reply.finish_reason is None
        return reply.push

    return _fastest(ids, lambda: after(100), lambda: after(100_000))


def detokenize(model: str) -> list[float]:
    import tokenizers
    from tokenizers.decoders import DecodeStream

    tok = Tokenizer.load(model)
    theirs = tokenizers.Tokenizer.from_file(str(Path(model, "tokenizer.json"))).compile()

    def step_theirs(ids: list[int]) -> None:
        step = DecodeStream(theirs, skip_special_tokens=True).step
        for token_id in ids:
            step(token_id)

    def push_ours(ids: list[int]) -> None:
        push = Detokenizer(tok).push
        for token_id in ids:
            push(token_id)

    ids = _encode(tok, _prose()[:100_000])
    return [ns / len(ids) for ns in _fastest([ids], lambda: push_ours, lambda: step_theirs)]


def _fastest(items: list[Any], *makers: Callable[[], Callable[[Any], Any]]) -> list[float]:
    """For each maker, nanoseconds an item in its best round. The makers take turns."""
    best = [float("inf")] * len(makers)
    for _ in range(ROUNDS):
        for index, make in enumerate(makers):
            feed = make()
            start = time.thread_time_ns()
            for item in items:
                feed(item)
            best[index] = min(best[index], (time.thread_time_ns() - start) / len(items))
    return best


def _reply(tok: Tokenizer) -> ReplyStream:
    prompt = Prompt.from_ids(_encode(tok, PROMPT), tools=TOOLS, reply_format="hermes")
    return ReplyStream(tok, prompt, stop=STOPS)


def _prose() -> str:
    text = real_text()[10_000:]
    for stop in STOPS:
        text = text.replace(stop, "")
    return text


def _encode(tok: Tokenizer, text: str) -> list[int]:
    return tok.encode(text, add_special_tokens=False)
