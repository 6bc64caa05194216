"""`Prompt` and `Media`: what an engine is given, and what a reply starts from.

A prompt keeps its ids as the runs that the segment cache shares.
"""

import builtins
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NoReturn, TypedDict, Unpack

import msgspec

from tokenlane import stored
from tokenlane.model.pipeline import MAX_TOKEN_ID
from tokenlane.plain import plain_copy
from tokenlane.reply.formats.declared import resolve_format
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.stored import old_pickles
from tokenlane.tokenizer.checks import check_ids
from tokenlane.tools import Tool, check_tools

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(list[int]).decode
_json_of = attrgetter("json")
_count_of = attrgetter("count")


class Run(msgspec.Struct, frozen=True, gc=False):
    """Consecutive ids as JSON, with a comma before each, ready to be joined."""

    json: bytes
    count: int
    # The same ids as numbers. A server passes only the JSON on, so its cache does without these.
    numbers: Sequence[int] | None = None

    @classmethod
    def of(cls, ids: Sequence[int]) -> "Run":
        return cls(b"," + _encode(ids)[1:-1] if ids else b"", len(ids), ids)

    def __sizeof__(self) -> int:
        return len(self.json) + (0 if self.numbers is None else 8 * self.count)


class FrozenIds(list[int]):
    """A real list, so that every library takes it, which refuses to change."""

    __slots__ = ()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("A prompt's ids cannot be changed. Change a copy: list(prompt.ids).")

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __imul__ = _refuse

    def __iadd__(self, other: Iterable[int]) -> list[int]:  # type: ignore[override, misc]
        return [*self, *other]

    __reduce__ = stored.reduce


def join_ids(runs: Sequence[Run]) -> FrozenIds:
    ids = FrozenIds()
    for run in runs:
        list.extend(ids, _decode(join_json([run])) if run.numbers is None else run.numbers)
    return ids


def join_json(runs: Sequence[Run]) -> bytes:
    """The JSON array of all the ids, without touching one of them."""
    parts = [b"[", *filter(None, map(_json_of, runs)), b"]"]
    parts[1] = parts[1].removeprefix(b",")
    return b"".join(parts)


@dataclass(frozen=True)
class Media:
    """One image, and the ids that stand for it: `prompt.ids[offset : offset + length]`."""

    offset: int
    length: int
    # The SHA-256 of `bytes`, in hex.
    hash: str
    bytes: builtins.bytes = field(repr=False)
    modality: str = "image"

    __reduce__ = stored.reduce


class Prompt:
    """A frozen, picklable value that holds no tokenizer or cache.

    Get one from `Renderer.render`, `Renderer.extend` or `Prompt.from_ids`.
    """

    media: tuple[Media, ...] = ()
    reply_format: ReplyFormat | None = None
    # The indices of the messages that were left out to make it fit.
    dropped: tuple[int, ...] = ()
    _runs: Sequence[Run] = ()
    _count = 0
    _texts: Sequence[str] = ()
    # Other prompts may share these, so nothing may change them.
    _tools: list[Tool] | None = None
    # What the prompt was rendered from. Only `chat/` looks inside it.
    _conversation: object = None
    # The start and the end of each run of ids that `extend` was given as sampled.
    _sampled: tuple[tuple[int, int], ...] = ()

    @classmethod
    def from_ids(
        cls,
        ids: Iterable[int],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        reply_format: ReplyFormat | str | Mapping[str, Any] | None = None,
    ) -> "Prompt":
        """A prompt for ids that were made elsewhere."""
        return new_prompt(
            [Run.of(tuple(check_ids(ids, MAX_TOKEN_ID, "ids")))],
            _tools=check_tools(plain_copy(tools, "tools")),
            reply_format=resolve_format(reply_format),
        )

    @property
    def ids(self) -> list[int]:
        """A list that cannot be changed. It is built on first use, which rendering never needs."""
        ids: list[int] | None = self.__dict__.get("_ids")
        if ids is None:
            ids = self.__dict__["_ids"] = join_ids(self._runs)
        return ids

    @property
    def mask(self) -> list[int]:
        """1 for each id that `extend` was given as sampled, and else 0. The list is yours."""
        mask = [0] * self._count
        for start, end in self._sampled:
            mask[start:end] = [1] * (end - start)
        return mask

    @property
    def text(self) -> str:
        """For display: encoding it need not give `ids`. It too is built on first use."""
        if len(self._texts) != 1:
            self.__dict__["_texts"] = ["".join(self._texts)]
        return self._texts[0]

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        """The tools that the reply may call. Each read gives a new copy, which is yours."""
        copy: list[Tool] | None = plain_copy(self._tools, "tools")
        return copy

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A Prompt is frozen, so {name!r} cannot be set.")

    def __eq__(self, other: object) -> bool:
        names = ("ids", "text", "media", "_tools", "reply_format", "dropped")
        return isinstance(other, Prompt) and all(
            getattr(self, name) == getattr(other, name) for name in names
        )

    def __hash__(self) -> int:
        return hash(ids_json(self))

    def __repr__(self) -> str:
        return f"<Prompt of {count_ids(self)} ids, ending in {self.text[-40:]!r}>"

    __reduce__ = stored.reduce

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only a pickle of an earlier release calls this."""
        vars(self).update(vars(old_pickles.read_prompt(state)))


class PromptFields(TypedDict, total=False):
    _texts: Sequence[str]
    media: tuple[Media, ...]
    reply_format: ReplyFormat | None
    dropped: tuple[int, ...]
    _tools: list[Tool] | None
    _conversation: object
    _sampled: tuple[tuple[int, int], ...]


def new_prompt(
    runs: Sequence[Run], like: Prompt | None = None, **fields: Unpack[PromptFields]
) -> Prompt:
    """A prompt of these runs. Fields that are not given come from `like`."""
    prompt = Prompt()
    own = prompt.__dict__
    if like:
        own |= like.__dict__
        own["_ids"] = None
    own |= fields
    own["_runs"] = runs
    own["_count"] = sum(map(_count_of, runs))
    return prompt


def continued(prompt: Prompt, ids: Sequence[int]) -> Prompt:
    """The prompt followed by some ids, for an engine that goes on with a reply."""
    if not ids:
        return prompt
    return new_prompt([*prompt._runs, Run.of(tuple(ids))], like=prompt, _conversation=None)


def with_format(prompt: Prompt, reply_format: ReplyFormat | None) -> Prompt:
    return new_prompt(prompt._runs, like=prompt, reply_format=reply_format)


def runs_of(prompt: Prompt) -> Sequence[Run]:
    return prompt._runs


def sampled_ranges(prompt: Prompt) -> tuple[tuple[int, int], ...]:
    return prompt._sampled


def tools_of(prompt: Prompt) -> list[Tool] | None:
    """`prompt.tools` without the copy, for code that only reads them."""
    return prompt._tools


def count_ids(prompt: Prompt) -> int:
    return prompt._count


def ids_json(prompt: Prompt) -> bytes:
    return join_json(prompt._runs)


def last_ids(prompt: Prompt, count: int) -> list[int]:
    """The end of `prompt.ids`, without building the rest."""
    ids: list[int] = []
    for run in reversed(prompt._runs):
        # The first part is empty, or else holds the ids that are not wanted.
        ids[:0] = map(int, run.json.rsplit(b",", count - len(ids))[1:])
        if len(ids) == count:
            break
    return ids
