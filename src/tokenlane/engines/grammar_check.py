"""Checking that an engine keeps to the grammar that it was sent.

With a reasoning parser, vLLM and SGLang put a grammar off until they see reasoning end. If the
model does not reason, that is never, and free text would pass for structured output.
"""

from contextlib import aclosing
from functools import lru_cache

from tokenlane.engines.engine import Steps
from tokenlane.engines.resume import first_ids
from tokenlane.errors import EngineError
from tokenlane.grammar.matcher import Matcher, own_calls_of, reasoning_of
from tokenlane.prompt import Prompt, tools_of
from tokenlane.reply.detokenizer import Stops
from tokenlane.reply.events import CONTENT, Delta, Finish
from tokenlane.reply.reader import ReplyReader, ReplyRules
from tokenlane.tokenizer.core import Core

# Engines allow any whitespace between the parts of JSON, and a model can get lost in it.
MAX_WHITESPACE = 128
# Two forms of a call differ within so many ids.
_OPENING_IDS = 3
_QUOTE, _BACKSLASH, _SLASH, _U, _DELETE, _X = b'"\\/u\x7fx'
# llguidance's JSON has neither the escape of a slash nor a raw DEL. These do as well.
_JSON_EQUALS = {_SLASH: _BACKSLASH, _DELETE: _X}


async def held_to_grammar(
    steps: Steps, prompt: Prompt, grammar: Matcher, core: Core, engine: str
) -> Steps:
    """The steps up to the first id that the grammar forbids, which is an error."""
    async with aclosing(steps):
        checker = _Checker(prompt, grammar, core)
        async for step in steps:
            for count, token_id in enumerate(step.ids):
                if fault := checker.fault(token_id):
                    if count:
                        yield first_ids(step, count)
                    raise EngineError(f"{engine} did not keep to the grammar: {fault}")
            yield step


class _Checker:
    def __init__(self, prompt: Prompt, grammar: Matcher, core: Core) -> None:
        self._core = core
        own_calls = own_calls_of(grammar)
        may_be_list = tools_of(prompt) and not (own_calls and own_calls.as_list is None)
        self._calls = _CallWatch(prompt, core) if may_be_list else None
        self._holds_own_calls = own_calls is not None
        self._count = 0
        self._is_in_other_form = False
        self._matcher = grammar.copy()
        self._json = _CompactJson() if grammar.kind == "json_schema" else None
        # The engine is sent the grammar of the answer alone, once any reasoning is over.
        reasoning = reasoning_of(grammar)
        if reasoning and reasoning.is_open:
            for token_id in core.encode(reasoning.closer):
                self._matcher.accept(token_id)

    def fault(self, token_id: int) -> str | None:
        self._count += 1
        has_only_calls = self._calls and self._calls.read(token_id)
        if not self._is_in_other_form and self._accepts(token_id):
            if self._json and self._json.whitespace > MAX_WHITESPACE:
                return (
                    f"it wrote over {MAX_WHITESPACE} characters of whitespace in a row. Start it "
                    "with free whitespace in JSON turned off."
                )
            return None
        # Calls are read in the model's own format and as a JSON list, whichever was asked for.
        if has_only_calls and (self._is_in_other_form or self._count <= _OPENING_IDS):
            self._is_in_other_form = True
            return None
        spelling = self._core.spelling(token_id)
        if self._holds_own_calls:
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
        tried = (byte, _JSON_EQUALS.get(byte, byte)) if self._holds_own_calls else (byte,)
        return any(each in byte_ids and self._matcher.accept(byte_ids[each]) for each in tried)


class _CallWatch:
    def __init__(self, prompt: Prompt, core: Core) -> None:
        self._reader = ReplyReader(core, prompt, Stops(), ReplyRules(json_list=True))
        self._has_only_calls = True

    def read(self, token_id: int) -> bool:
        """Whether the reply, with this id, can still be calls and no content."""
        for event in self._reader.read([token_id]):
            is_content = type(event) is Delta and event.block == CONTENT and event.text.strip()
            if is_content or (type(event) is Finish and event.reason != "tool_calls"):
                self._has_only_calls = False
        return self._has_only_calls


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
