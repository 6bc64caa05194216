"""`Prompt`: what an engine is given, and what a reply starts from."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from tokenlane.chat.ids import Run, join_ids, join_json, total
from tokenlane.chat.images.media import Media
from tokenlane.chat.plain import plain_copy
from tokenlane.chat.request import Request
from tokenlane.chat.tools import check_tools
from tokenlane.formats import ReplyFormat, resolve_format
from tokenlane.model.pipeline import MAX_TOKEN_ID
from tokenlane.tokenizer.checks import check_ids


class Prompt:
    """A frozen, picklable value that holds no tokenizer or cache.

    Get one from `Renderer.render`, `Renderer.extend` or `Prompt.from_ids`.
    """

    # For display: encoding it need not give `ids`.
    text: str = ""
    media: tuple[Media, ...] = ()
    # The tools that the reply may call.
    tools: list[dict[str, Any]] | None = None
    reply_format: ReplyFormat | None = None
    # The indices of the messages that were left out to make it fit.
    dropped: tuple[int, ...] = ()
    _runs: Sequence[Run] = ()
    _request: Request | None = None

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
            tools=check_tools(plain_copy(tools, "tools")),
            reply_format=resolve_format(reply_format),
        )

    @property
    def ids(self) -> list[int]:
        """A list that cannot be changed. It is built on first use: a server never needs it."""
        if (ids := self.__dict__.get("_ids")) is None:
            ids = self.__dict__["_ids"] = join_ids(self._runs)
        return ids

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A Prompt is frozen, so {name!r} cannot be set.")

    def __eq__(self, other: object) -> bool:
        fields = ("ids", "text", "media", "tools", "reply_format", "dropped")
        return isinstance(other, Prompt) and all(
            getattr(self, field) == getattr(other, field) for field in fields
        )

    def __hash__(self) -> int:
        return hash(ids_json(self))

    def __repr__(self) -> str:
        return f"<Prompt of {count_ids(self)} ids, ending in {self.text[-40:]!r}>"

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in self.__dict__.items() if name != "_ids"}
        return state | {"_runs": list(self.ids)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _runs=[Run.of(state["_runs"])])


def new_prompt(runs: Sequence[Run], like: Prompt | None = None, **fields: Any) -> Prompt:
    """A prompt of these runs. Fields that are not given come from `like`."""
    prompt = Prompt()
    prompt.__dict__.update(like.__dict__ if like else (), _runs=runs, _ids=None, **fields)
    return prompt


def runs_of(prompt: Prompt) -> Sequence[Run]:
    return prompt._runs


def request_of(prompt: Prompt) -> Request | None:
    """The conversation that a prompt was rendered from."""
    return prompt._request


def count_ids(prompt: Prompt) -> int:
    return total(prompt._runs)


def ids_json(prompt: Prompt) -> bytes:
    return join_json(prompt._runs)
