"""Checking that an engine keeps to the grammar that it was sent.

With a reasoning parser, vLLM and SGLang put a grammar off until they see reasoning end. If the
model does not reason, that is never, and free text would pass for structured output.
"""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from functools import lru_cache

from tokenlane.engines.engine import Sampling, Steps, first_ids
from tokenlane.errors import EngineError
from tokenlane.grammar.matcher import Matcher
from tokenlane.prompt import Prompt
from tokenlane.tokenizer.core import Core

# Engines allow any whitespace between the parts of JSON, and a model can get lost in it.
MAX_WHITESPACE = 128
_QUOTE, _BACKSLASH, _SLASH, _U, _DELETE, _X = b'"\\/u\x7fx'
# llguidance's JSON has neither the escape of a slash nor a raw DEL. These do as well.
_JSON_EQUALS = {_SLASH: _BACKSLASH, _DELETE: _X}


async def checked(
    generate: Callable[[Prompt, Sampling], Steps],
    core: Core,
    holds_calls: bool,
    prompt: Prompt,
    sampling: Sampling,
) -> Steps:
    """The steps up to the first id that the grammar forbids, which is an error.

    `holds_calls` says that the grammar is for calls in the model's own format.
    """
    checker = None
    if grammar := sampling.grammar:
        checker = _Checker(grammar.copy(), core, sampling.stop_ids, holds_calls)
        # An engine may move its matcher along, and a reply may ask it more than once.
        sampling = replace(sampling, grammar=grammar.copy())
    async with aclosing(generate(prompt, sampling)) as steps:
        async for step in steps:
            for count, token_id in enumerate(step.ids):
                if checker and (fault := checker.fault(token_id)):
                    if count:
                        yield first_ids(step, count)
                    raise EngineError(f"The engine did not keep to the grammar: {fault}")
            yield step


class _Checker:
    def __init__(
        self, matcher: Matcher, core: Core, stop_ids: frozenset[int], holds_calls: bool
    ) -> None:
        self._matcher = matcher
        self._core = core
        self._stop_ids = stop_ids
        self._holds_calls = holds_calls
        self._json = _CompactJson() if matcher.kind == "json_schema" else None

    def fault(self, token_id: int) -> str | None:
        if self._accepts(token_id) or (token_id in self._stop_ids and self._matcher.is_complete):
            if self._json and self._json.whitespace > MAX_WHITESPACE:
                return (
                    f"it wrote over {MAX_WHITESPACE} characters of whitespace in a row. Start it "
                    "with free whitespace in JSON turned off."
                )
            return None
        spelling = self._core.spelling(token_id)
        if self._holds_calls:
            return (
                f"it wrote {spelling!r}, which does not fit the tools. It may not enforce a "
                "keyword of their schemas, or run with a reasoning parser."
            )
        return f"it wrote {spelling!r}. If it runs with a reasoning parser, start it without."

    def _accepts(self, token_id: int) -> bool:
        core = self._core
        if token_id in core.end_ids or token_id >= core.vocab_size:
            return self._matcher.accept(token_id)
        data = core.vocabulary().bytes[token_id]
        compact = self._json.compacted(data) if self._json else data
        if compact == data and self._matcher.accept(token_id):
            return True
        # This also lets an added token stand for its text, as other grammar libraries do.
        return all(map(self._accepts_byte, compact))

    def _accepts_byte(self, byte: int) -> bool:
        byte_ids = _byte_ids(self._core)
        tried = (byte, _JSON_EQUALS.get(byte, byte)) if self._holds_calls else (byte,)
        return any(each in byte_ids and self._matcher.accept(byte_ids[each]) for each in tried)


class _CompactJson:
    """Rewrites JSON as our grammars spell it: no free whitespace, and no needless escape."""

    def __init__(self) -> None:
        # How many characters of free whitespace the text so far ends in.
        self.whitespace = 0
        self._in_string = False
        self._is_escaped = False
        self._digits_left = 0

    def compacted(self, data: bytes) -> bytes:
        kept = bytearray()
        for byte in data:
            if self._in_string:
                kept += self._inside_string(byte)
            elif byte in b" \t\r\n":
                self.whitespace += 1
            else:
                self.whitespace = 0
                self._in_string = byte == _QUOTE
                kept.append(byte)
        return bytes(kept)

    def _inside_string(self, byte: int) -> bytes:
        """A character that is given by its number counts as an "x"."""
        if self._digits_left:
            self._digits_left -= 1
            return b""
        if self._is_escaped:
            self._is_escaped = False
            if byte == _U:
                self._digits_left = 4
                return b"x"
            return b"/" if byte == _SLASH else bytes([_BACKSLASH, byte])
        if byte == _BACKSLASH:
            self._is_escaped = True
            return b""
        self._in_string = byte != _QUOTE
        return bytes([_X if byte == _DELETE else byte])


@lru_cache(1)
def _byte_ids(core: Core) -> dict[int, int]:
    table = core.vocabulary().bytes
    return {data[0]: token_id for token_id, data in enumerate(table) if len(data) == 1}
