"""`Prompt`: what an engine is given, and what a reply starts from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenlane.chat.ids import Run, join_ids
from tokenlane.model.pipeline import MAX_TOKEN_ID
from tokenlane.tokenizer.checks import check_ids, check_list


@dataclass(frozen=True, kw_only=True, eq=False)
class Prompt:
    """A frozen value that holds no tokenizer or cache."""

    _runs: Sequence[Run] = field(repr=False)
    text: str = field(default="", repr=False)
    media: tuple[Any, ...] = ()
    tools: list[dict[str, Any]] | None = None
    reply_format: Any = None
    dropped: tuple[int, ...] = ()

    @classmethod
    def from_ids(
        cls,
        ids: Iterable[int],
        *,
        tools: Iterable[dict[str, Any]] | None = None,
        reply_format: Any = None,
    ) -> "Prompt":
        """A prompt for ids that were made elsewhere."""
        return cls(
            _runs=[Run.of(tuple(check_ids(ids, MAX_TOKEN_ID, "ids")))],
            tools=None if tools is None else list(check_list(tools, "tools", "objects")),
            reply_format=reply_format,
        )

    @cached_property
    def ids(self) -> list[int]:
        return join_ids(self._runs)
