"""The jobs that turn texts into an embedder's or a reranker's ids, as sentence-transformers does.

They run wherever the pool puts them.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, Self
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from tokenlane.chat.renderer import Renderer, chat_format_of, source_of
from tokenlane.engines.engine import TextPair
from tokenlane.errors import InvalidInput
from tokenlane.generation.prompts import PromptLimits, Rendered, check_runs, encode_texts
from tokenlane.generation.request import Texts
from tokenlane.model.encoder_config import EncoderConfig, Templating
from tokenlane.tokenizer.checks import check_text, check_texts
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.pairs import longest_first
from tokenlane.tokenizer.tokenizer import core_of, lowercasing

_PAIR_ROLES = ("query", "document")
_lowercasing: WeakKeyDictionary[Renderer, Renderer] = WeakKeyDictionary()


class Wording(Struct, frozen=True):
    """What a request's texts are written with."""

    config: EncoderConfig
    prompt: str
    # The request's own variables for the template.
    variables: dict[str, Any]
    trusts_control_tokens: bool


def renderer_for(renderer: Renderer, config: EncoderConfig) -> Renderer:
    """With `do_lower_case`, one whose tokenizer lowercases. The other routes keep the plain one."""
    if not config.lowercases:
        return renderer
    if renderer not in _lowercasing:
        _lowercasing[renderer] = Renderer(lowercasing(renderer.tokenizer), cache_bytes=0)
    return _lowercasing[renderer]


def encode_inputs(
    renderer: Renderer, texts: Texts, limits: PromptLimits, wording: Wording
) -> tuple[list[Rendered], int]:
    """An embedder's inputs, and how many ids at the start of each its pooling leaves out."""
    config = wording.config
    inputs = texts.prompts
    if config.templating:
        writer = _Writer(renderer, wording, config.templating, ["user"])
        inputs = [
            writer.ids([_checked(given, texts.param)], limits.kept, limits.fit.side == "left")
            if isinstance(given, str)
            else given
            for given in inputs
        ]
    elif wording.prompt:
        inputs = [wording.prompt + given if isinstance(given, str) else given for given in inputs]
    renderer = renderer_for(renderer, config)
    rendered = encode_texts(renderer, replace(texts, prompts=inputs), limits)
    are_texts = [isinstance(given, str) for given in inputs]
    if config.pools_prompt or not (wording.prompt and any(are_texts)):
        return rendered, 0
    if not all(are_texts):
        raise InvalidInput("With this model's prompt, send texts and ids apart.", param=texts.param)
    ids = renderer.tokenizer.encode(wording.prompt, add_special_tokens=texts.add_special_tokens)
    last = core_of(renderer.tokenizer).added.get(ids[-1]) if ids else None
    return rendered, len(ids) - 1 if last and last.special else len(ids)


class Text(Struct, frozen=True):
    """The start of a text, with its ids and where each ends."""

    text: str
    ids: list[int]
    ends: list[int]
    # How many ids it had before it was shortened to save work.
    length: int

    @classmethod
    def of(cls, core: Core, text: str, limit: int | None) -> Self:
        """At most `limit` ids count."""
        ids, spans = core.encode_with_offsets(text, "all")
        whole = cls(text, ids, [end for _, end in spans], len(ids))
        if limit is None or limit >= len(ids):
            return whole
        return replace(whole.start(core, limit), length=limit)

    def start(self, core: Core, count: int) -> Self:
        return replace(
            self, text=self.cut_to(core, count), ids=self.ids[:count], ends=self.ends[:count]
        )

    def cut_to(self, core: Core, count: int) -> str:
        """The longest start of the text that has at most `count` ids."""
        if count >= len(self.ids):
            return self.text
        # A start can take more ids alone than it did in the whole, as when it splits a character.
        for end in reversed(self.ends[:count]):
            if len(core.encode(self.text[:end])) <= count:
                return self.text[:end]
        return ""


class PairLimits(Struct, frozen=True):
    """The most ids of a pair and of each text."""

    pair: int | None
    query: int | None
    document: int | None
    # The setting that forbids cutting the end off a pair that is too long, if one does.
    forbidden_by: str | None


def read_query(
    renderer: Renderer, query: str, documents: list[str], limits: PairLimits, wording: Wording
) -> Text:
    """Check all the texts, and give as much of the query as any pair can use."""
    config = wording.config
    core = core_of(renderer_for(renderer, config).tokenizer)
    least = 1 if config.templating else core.pair_template().special_count + 2
    if limits.pair is not None and limits.pair < least:
        raise InvalidInput(
            f"A pair needs {least} tokens at least, but the limit is {limits.pair}.",
            param="truncate_prompt_tokens",
        )
    for document in check_texts(documents, "documents"):
        check_runs(document, "documents")
    text = Text.of(core, _checked(query, "query"), limits.query)
    if wording.prompt and not config.templating:
        text = Text.of(core, wording.prompt + text.text, None)
    # In a template the query may have other ids than alone, so there is a margin.
    return text if limits.pair is None else text.start(core, 2 * limits.pair)


def fitted_pairs(
    renderer: Renderer, query: Text, documents: list[str], limits: PairLimits, wording: Wording
) -> list[TextPair]:
    config = wording.config
    core = core_of(renderer_for(renderer, config).tokenizer)
    if config.templating:
        writer = _Writer(renderer, wording, config.templating, _PAIR_ROLES)
        return [_written_pair(core, writer, query, text, limits) for text in documents]
    texts = [Text.of(core, text, limits.document) for text in documents]
    if config.task is None and not wording.trusts_control_tokens:
        _refuse_control_tokens(core, query, texts)
    pairs = _joined_pairs(core, query, texts, limits)
    if not config.lowercases:
        return pairs
    return [p._replace(query=_lower(p.query), document=_lower(p.document)) for p in pairs]


def _joined_pairs(
    core: Core, query: Text, documents: list[Text], limits: PairLimits
) -> list[TextPair]:
    """The longer text of a pair loses its end first, as in transformers."""
    template = core.pair_template()
    queries: dict[int, str] = {}
    pairs = []
    for document in documents:
        kept = (query.length, document.length)
        if limits.pair is not None:
            _check_cut(template.special_count + sum(kept), limits)
            kept = longest_first(*kept, limits.pair - template.special_count)
        if kept[0] not in queries:
            queries[kept[0]] = query.cut_to(core, kept[0])
        joined = template.join(query.ids[: kept[0]], document.ids[: kept[1]], True)
        texts = queries[kept[0]], document.cut_to(core, kept[1])
        pairs.append(TextPair(*texts, joined.ids, joined.type_ids))
    return pairs


def _written_pair(
    core: Core, writer: "_Writer", query: Text, document: str, limits: PairLimits
) -> TextPair:
    if limits.document is not None:
        document = Text.of(core, document, limits.document).text
    ids = writer.ids([query.text, document], None if limits.forbidden_by else limits.pair)
    _check_cut(len(ids), limits)
    return TextPair(query.text, document, ids, [0] * len(ids))


def _check_cut(count: int, limits: PairLimits) -> None:
    if limits.forbidden_by and limits.pair is not None and count > limits.pair:
        raise InvalidInput(
            f"A query and a document have over {limits.pair} tokens together, and with "
            f"{limits.forbidden_by} they cannot be cut. Shorten them.",
            param="documents",
        )


def _refuse_control_tokens(core: Core, query: Text, documents: list[Text]) -> None:
    """For a chat model whose files name no template for pairs: the engine may write one."""
    if not core.info.chat_templates:
        return
    special = {token.id for token in core.added.values() if token.special}
    for param, text in [("query", query), *(("documents", text) for text in documents)]:
        if found := special.intersection(text.ids):
            raise InvalidInput(
                f"A text in {param} spells the control token {core.spelling(min(found))}, which "
                "the engine would obey. Take it out.",
                param=param,
            )


class _Writer:
    """Writes one text for each role into the chat template. The prompt is a system message."""

    def __init__(
        self, renderer: Renderer, wording: Wording, templating: Templating, roles: Sequence[str]
    ) -> None:
        source = source_of(renderer, None, False)
        self._format = chat_format_of(renderer_for(renderer, wording.config), source, False)
        self._wording = wording
        self._templating = templating
        self._roles = roles
        # `task` is only offered. A request's other variables must not be lost.
        given = wording.variables.keys() - {"task"}
        if unread := [name for name in given if not self._format.reads(name)]:
            raise InvalidInput(
                f"This model's template does not read {min(unread)!r:.60}. Leave it out.",
                param=min(unread),
            )
        self._ending = self._probe()

    def ids(self, texts: Sequence[str], limit: int | None, cuts_left: bool = False) -> list[int]:
        ids = self._whole(texts)
        if limit is None or len(ids) <= limit:
            return ids
        if cuts_left:
            return ids[-limit:]
        ending = self._ending[-limit:] if self._templating.keeps_ending else []
        return ids[: limit - len(ending)] + ending

    def _probe(self) -> list[int]:
        """Check that each text is written, and give the ids that follow the last one."""
        short = ["0"] * len(self._roles)
        ids = self._whole(short)
        for index, role in enumerate(self._roles):
            if self._whole([*short[:index], "1", *short[index + 1 :]]) == ids:
                raise InvalidInput(
                    f"This model's chat template leaves out a message with the role {role!r}. "
                    "Give --chat-template one that writes it.",
                    param="model",
                )
        other = self._whole(["1 2 3 4"] * len(self._roles))
        from_end = zip(reversed(ids), reversed(other), strict=False)
        shared = sum(1 for _ in takewhile(lambda both: both[0] == both[1], from_end))
        return ids[len(ids) - shared :]

    def _whole(self, texts: Sequence[str]) -> list[int]:
        wording = self._wording
        turns = list(zip(self._roles, texts, strict=True))
        if wording.prompt:
            turns.insert(0, ("system", wording.prompt))
        in_parts = self._templating.in_parts
        messages: list[dict[str, Any]] = [
            {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            for role, text in turns
        ]
        variables = self._templating.variables | wording.variables
        return self._format.encode_unrepaired(messages, variables, wording.trusts_control_tokens)


def _checked(text: str, param: str) -> str:
    check_text(text, param)
    check_runs(text, param)
    return text


def _lower(text: str) -> str:
    """As a tokenizer does it, which has no final sigma."""
    return text.replace("Σ", "σ").lower()
