"""`GrammarCompiler`: a schema, a regex, choices or a grammar in Lark or GBNF to a `Matcher`."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from tokenlane.errors import InvalidInput
from tokenlane.grammar import compile_guard, enforceable
from tokenlane.grammar.matcher import Matcher, MatcherKind, check_state, copy_ending_at, prepared
from tokenlane.grammar.refusals import Subject, Unsupported
from tokenlane.grammar.sources import (
    Kind,
    Reasoning,
    checked_source,
    for_llguidance,
    reasoning_before,
)
from tokenlane.once import Once
from tokenlane.reply.ends import reply_end_ids
from tokenlane.reply.formats.declared import resolve_format
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.schemas import Schema
from tokenlane.tokenizer.core import Core, encode_inside
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

CACHED_GRAMMARS = 64
# Each tool has a schema, and only its JSON is kept.
_CACHED_SCHEMAS = 2048
# llguidance's own limits suit one schema. These are for many, each of which has passed those.
_LIMITS_FOR_MANY = {
    "initial_lexer_fuel": 10**8,
    "step_lexer_fuel": 10**7,
    "max_grammar_size": 10**7,
    "max_items_in_row": 10**5,
    "step_max_items": 10**6,
}
_ANY_SCHEMA = Subject.of_kind("json_schema")
_TOOLS = Subject("These tools", "tools")
# With one, a slow grammar would hold up every other.
_THREADS = 2


class _TooComplex(Unsupported):
    """Each try at such a grammar takes seconds, so it gets only one."""


class GrammarOptions(TypedDict, total=False):
    """The options of `GrammarCompiler.compile`."""

    json_schema: Mapping[str, Any] | str | None
    json_object: bool
    regex: str | None
    choice: Sequence[str] | None
    lark: str | None
    gbnf: str | None
    strict: bool
    reply_format: ReplyFormat | str | None
    in_reasoning: bool


class GrammarCompiler:
    """Threads can share one. It loads nothing until its first grammar."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        if not isinstance(tokenizer, Tokenizer | None):
            raise InvalidInput(
                f"tokenizer must be a tokenlane Tokenizer, not {type(tokenizer).__name__}.",
                param="tokenizer",
            )
        self._tokenizer = tokenizer
        self._vocabulary = Once(lambda: _vocabulary(self._core()))
        self._threads = Once(lambda: ThreadPoolExecutor(_THREADS, "tokenlane-grammar"))
        self._cached_start = lru_cache(CACHED_GRAMMARS)(self._start)
        # The hashes of large grammars that a child process has compiled together.
        self._survivors: frozenset[bytes] = frozenset()
        self._cached_schema = lru_cache(_CACHED_SCHEMAS)(self._enforceable)

    def compile(
        self,
        *,
        json_schema: Mapping[str, Any] | str | None = None,
        json_object: bool = False,
        regex: str | None = None,
        choice: Sequence[str] | None = None,
        lark: str | None = None,
        gbnf: str | None = None,
        strict: bool = True,
        reply_format: ReplyFormat | str | None = None,
        in_reasoning: bool = False,
    ) -> Matcher:
        """A new matcher for exactly one of the six kinds of grammar.

        Unless it is `strict`, a schema loses the keywords that cannot be enforced.
        With a `reply_format`, the reply may reason freely before the grammar applies, and may end
        with one of the format's `ends`.
        `in_reasoning` says that the prompt has already opened the reasoning.
        """
        core = self._core()
        given: list[tuple[Kind, Any]] = [
            ("json_schema", json_schema),
            ("json_schema", {"type": "object"} if json_object else None),
            ("regex", regex),
            ("choice", choice),
            ("lark", lark),
            ("gbnf", gbnf),
        ]
        given = [(kind, value) for kind, value in given if value is not None]
        if len(given) != 1:
            raise InvalidInput(
                "Give exactly one of json_schema, json_object, regex, choice, lark, gbnf."
            )
        [(kind, value)] = given
        subject = Subject.of_kind(kind)
        source = checked_source(kind, value, subject)
        form = resolve_format(reply_format)
        reasoning = reasoning_before(core, form, in_reasoning)
        grammar, enforced = self._cached_start(kind, json.dumps(source), reasoning, strict)
        build = partial(self._new_state, grammar, subject)
        matcher = Matcher(build, core, kind, json.loads(enforced), subject)
        return prepared(copy_ending_at(matcher, reply_end_ids(core, form)))

    async def compile_async(self, **options: Unpack[GrammarOptions]) -> Matcher:
        """`compile`, on a thread of the compiler's own."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads(), partial(self.compile, **options))

    def _core(self) -> Core:
        if self._tokenizer is None:
            raise InvalidInput(
                "Structured output needs a tokenizer. Make the GrammarCompiler with one.",
                param="tokenizer",
            )
        return core_of(self._tokenizer)

    def _start(
        self, kind: Kind, source_json: str, reasoning: Reasoning | None, strict: bool
    ) -> tuple[str, str]:
        """A grammar that llguidance takes, and the JSON of the source that it enforces."""
        source = json.loads(source_json)
        subject = Subject.of_kind(kind)
        if kind != "json_schema":
            return self._build(kind, source, reasoning, subject), source_json
        enforceable.simplify(source)
        return self._build_schema(source, reasoning, strict, subject), json.dumps(source)

    def _enforceable(self, schema_json: str, strict: bool, subject: Subject) -> str:
        schema = checked_source("json_schema", schema_json, subject)
        enforceable.simplify(schema)
        self._build_schema(schema, None, strict, subject)
        return json.dumps(schema)

    def _build_schema(
        self, schema: Schema, reasoning: Reasoning | None, strict: bool, subject: Subject
    ) -> str:
        """A schema that compiles as it is, is never relaxed."""
        try:
            return self._build("json_schema", schema, reasoning, subject)
        except _TooComplex:
            raise
        except InvalidInput as error:
            if error.param != subject.param:
                raise
            if strict:
                fault = enforceable.first_fault(schema, self._compiles)
                raise (fault.error(subject) if fault else error) from None
        enforceable.relax(schema)
        return self._build_schema(schema, reasoning, True, subject)

    def _compiles(self, schema: Schema) -> bool:
        try:
            self._build("json_schema", schema, None, _ANY_SCHEMA)
        except _TooComplex:
            raise
        except InvalidInput:
            return False
        return True

    def _build(self, kind: Kind, source: Any, reasoning: Reasoning | None, subject: Subject) -> str:
        core = self._core()
        grammar = for_llguidance(kind, source, reasoning, core.added_ids)
        if self._needs_trial(grammar) and not self._survive([grammar]):
            raise _TooComplex(
                f"{subject.name} cannot be used, being too complex: it refers too deeply, or "
                f"takes over {compile_guard.CPU_SECONDS} seconds to compile. Simplify it.",
                param=subject.param,
            )
        state = self._new_state(grammar, subject)
        state.compute_bitmask()  # Some grammars are found too complex only here.
        check_state(state, subject)
        return grammar

    def _needs_trial(self, grammar: str) -> bool:
        return len(grammar) > enforceable.SAFE_CHARS and _digest(grammar) not in self._survivors

    def _survive(self, grammars: list[str]) -> bool:
        core = self._core()
        if not compile_guard.survives(grammars, core.vocab_size, core.added_ids):
            return False
        kept = self._survivors if len(self._survivors) < 4 * _CACHED_SCHEMAS else frozenset()
        self._survivors = kept.union(map(_digest, grammars))
        return True

    def _new_state(self, grammar: str, subject: Subject, **limits: int) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        all_limits = LLParserLimits(verbose_errors=False, **limits)  # type: ignore[arg-type]
        try:
            return LLMatcher(self._vocabulary(), grammar, log_level=0, limits=all_limits)
        except ValueError as error:
            raise subject.refusal(str(error)) from None


def enforceable_schema(
    compiler: GrammarCompiler, schema: Schema, strict: bool, subject: Subject
) -> Schema:
    """For the rest of the package: a schema as it would be enforced."""
    enforced: Schema = json.loads(compiler._cached_schema(json.dumps(schema), strict, subject))
    return enforced


def try_together(compiler: GrammarCompiler, schemas: Iterable[Schema]) -> None:
    """Spare `enforceable_schema` a child process for each large one of these."""
    grammars = []
    for schema in schemas:
        with suppress(InvalidInput):  # It is raised again where the schema has a name.
            source = checked_source("json_schema", schema, _ANY_SCHEMA)
            enforceable.simplify(source)
            grammars.append(for_llguidance("json_schema", source, None, {}))
    if len(large := list(filter(compiler._needs_trial, grammars))) > 1:
        compiler._survive(large)


def joint_matcher(
    compiler: GrammarCompiler, kind: MatcherKind, source: Any, grammar: Callable[[], str]
) -> Matcher:
    """For a grammar that we have made of tools' schemas, which were each checked.

    `grammar` writes it for llguidance. That waits for a first use, which most engines never make.
    """

    def build() -> "LLMatcher":
        return compiler._new_state(grammar(), _TOOLS, **_LIMITS_FOR_MANY)

    return Matcher(build, compiler._core(), kind, source, _TOOLS)


def with_own_caches(compiler: GrammarCompiler) -> GrammarCompiler:
    """A compiler that shares only the vocabulary and the threads, which are costly."""
    other = GrammarCompiler(compiler._tokenizer)
    other._vocabulary = compiler._vocabulary
    other._threads = compiler._threads
    return other


def warm_up(compiler: GrammarCompiler) -> None:
    """Hand llguidance the vocabulary now. That takes half a second, and holds the GIL."""
    with suppress(Unsupported):  # The first grammar raises it again.
        compiler._vocabulary()


def threads_of(compiler: GrammarCompiler) -> ThreadPoolExecutor:
    return compiler._threads()


def _digest(grammar: str) -> bytes:
    return hashlib.sha256(grammar.encode()).digest()


class _Tokens:
    """What llguidance reads of a tokenizer."""

    bos_token_id = None

    def __init__(self, core: Core, end_ids: list[int]) -> None:
        self._core, self.eos_token_id = core, end_ids[0]
        self.tokens = core.vocabulary().bytes
        # No grammar matches these as text, so a JSON string cannot hold a control token.
        self.special_token_ids = sorted({*core.added, *end_ids})

    def __call__(self, text: bytes) -> list[int]:
        """The ids for text that a grammar forces. With none, any spelling of it is allowed."""
        return encode_inside(self._core, text.decode(), "none") or []


def _vocabulary(core: Core) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    if not (end_ids := sorted(i for i in core.end_ids if i < core.vocab_size)):
        raise Unsupported(
            f"{core.info.name} has no end token, so a grammar could never end its reply. Set "
            "eos_token in its tokenizer_config.json.",
            param="tokenizer",
        )
    return LLTokenizer(TokenizerWrapper(_Tokens(core, end_ids)), eos_token=end_ids)
