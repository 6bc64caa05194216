"""The one place where any engine's output is checked against what the request was promised.

An engine may skip a keyword of a schema, or drop a grammar whole. With a reasoning parser, vLLM and
SGLang put a grammar off until they see reasoning end, which may be never. So a finished value of
JSON is validated, and the ids of any other grammar are followed by our own matcher.
"""

from collections.abc import Mapping
from functools import lru_cache

from msgspec import Struct

from tokenlane.engines.engine import Generate, Sampling, Sink, Step, first_ids
from tokenlane.errors import EngineError
from tokenlane.grammar.matcher import Matcher
from tokenlane.grammar.validation import Validator
from tokenlane.prompt import Prompt
from tokenlane.reply.ends import reply_end_ids
from tokenlane.reply.events import Block, BlockEnd, BlockStart, Delta, Event, Finish
from tokenlane.tokenizer.core import Core

# Engines allow any whitespace between the parts of JSON, and a model can get lost in it.
MAX_WHITESPACE = 1024
_JSON_STARTS = frozenset('{["-0123456789tfn')
_LEFT = "The engine did not keep to the grammar:"
_PARSER_HINT = "If it runs with a reasoning parser, start it without."


class Promise(Struct, frozen=True):
    """What the JSON of a reply must fit."""

    # The content of a reply that makes no call.
    answer: Validator | None = None
    # The tools that it may call, and the arguments of each. None leaves a tool's arguments free.
    tools: Mapping[str, Validator | None] = {}
    must_call: bool = False
    # Whether a call of any other name passes unchecked, as it does where nothing is promised.
    allows_other_tools: bool = False


class JsonCheck:
    """Follows the events of one reply."""

    def __init__(self, promise: Promise, end_texts: list[str]) -> None:
        """`end_texts` spell the tokens that end a reply, if the client asked to see those."""
        self._promise = promise
        self._end_texts = end_texts
        self._content: list[str] = []
        self._arguments: list[str] = []
        self._has_called = False
        self._has_spoken = False
        self._whitespace = 0

    def fault(self, event: Event, is_cut_short: bool) -> str | None:
        """`is_cut_short` says that the event ends a reply which the model did not finish."""
        if type(event) is Delta and event.block.kind == "call":
            self.add_arguments(event.text)
        elif type(event) is Delta and event.block.kind == "content":
            return self._in_content(event.text)
        elif type(event) is BlockStart and event.block.kind == "call":
            return self._at_call(event.block)
        elif type(event) is BlockEnd and event.block.kind == "call" and not is_cut_short:
            return self._in_arguments(event.block)
        elif type(event) is Finish and not is_cut_short:
            return self._at_end()
        return None

    def add_arguments(self, text: str) -> None:
        """They are checked once they are whole."""
        self._arguments.append(text)

    def _in_content(self, text: str) -> str | None:
        promise = self._promise
        if self._has_called or not (promise.answer or promise.must_call):
            return None
        self._content.append(text)
        if text.isspace():
            self._whitespace += len(text)
            if self._whitespace > MAX_WHITESPACE:
                return (
                    f"{_LEFT} it wrote over {MAX_WHITESPACE} characters of whitespace in a row. "
                    "Start it with free whitespace in JSON turned off."
                )
            return None
        self._whitespace = 0
        if self._has_spoken:
            return None
        self._has_spoken = True
        if promise.must_call or text.lstrip()[0] not in _JSON_STARTS:
            due = "a call" if promise.must_call else "JSON"
            return f"{_LEFT} it wrote {text!r:.40} where {due} was due. {_PARSER_HINT}"
        return None

    def _at_call(self, call: Block) -> str | None:
        self._has_called = True
        self._arguments = []
        if call.name not in self._promise.tools and not self._promise.allows_other_tools:
            return f"{_LEFT} it called {call.name!r:.130}, which is not among the tools in effect."
        if self._has_spoken:
            return f"{_LEFT} it wrote both an answer and a call."
        return None

    def _in_arguments(self, call: Block) -> str | None:
        validator = self._promise.tools.get(call.name)
        if validator and (misfit := validator.misfit("".join(self._arguments))):
            return f"The arguments for the tool {call.name!r:.130} do not fit its schema: {misfit}"
        return None

    def _at_end(self) -> str | None:
        if self._has_called:
            return None
        if self._promise.must_call:
            return f"{_LEFT} it ended the reply with no call. {_PARSER_HINT}"
        answer = self._promise.answer
        text = "".join(self._content)
        for end in self._end_texts:
            text = text.removesuffix(end)
        if answer and (misfit := answer.misfit(text)):
            return f"The reply does not fit its schema: {misfit}"
        return None


async def matched(
    generate: Generate, core: Core, prompt: Prompt, sampling: Sampling, sink: Sink
) -> None:
    """The steps up to the first id that their grammar forbids, which is an error."""
    if sampling.grammar is None:
        await generate(prompt, sampling, sink)
        return
    matcher = sampling.grammar.copy()
    end_ids = reply_end_ids(core, prompt.reply_format)

    def follow(step: Step) -> None:
        for count, token_id in enumerate(step.ids):
            is_end = token_id in sampling.stop_ids and matcher.is_complete
            if not (is_end or _accepts(matcher, core, end_ids, token_id)):
                if count:
                    sink.take(first_ids(step, count))
                raise EngineError(f"{_LEFT} it wrote {core.spelling(token_id)!r}. {_PARSER_HINT}")
        if step.finish_reason == "stop" and not matcher.is_complete:
            sink.take(step._replace(finish_reason=None))
            raise EngineError(f"{_LEFT} it ended the reply too early.")
        sink.take(step)

    await generate(prompt, sampling, Sink(follow))


def _accepts(matcher: Matcher, core: Core, end_ids: frozenset[int], token_id: int) -> bool:
    """Other grammar libraries let an added token stand for its text, and split text otherwise."""
    if matcher.accept(token_id):
        return True
    if token_id in end_ids or token_id >= core.vocab_size:
        return False
    byte_ids = _byte_ids(core)
    data = core.vocabulary().bytes[token_id]
    return all(byte in byte_ids and matcher.accept(byte_ids[byte]) for byte in data)


@lru_cache(1)
def _byte_ids(core: Core) -> dict[int, int]:
    table = core.vocabulary().bytes
    return {data[0]: token_id for token_id, data in enumerate(table) if len(data) == 1}
