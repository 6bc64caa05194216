"""An episode as the page shows it: a line for each sequence, and the tokens of one."""

from msgspec import Struct

from tokenlane.errors import InvalidInput
from tokenlane.generation.episodes.episode import Cause, Episode, Fork, Turn
from tokenlane.generation.model import ServedModel
from tokenlane.server.page.views import Inherited
from tokenlane.tokenizer.core import Core


class ForkToken(Struct):
    id: int
    # Empty if the token is no whole characters.
    text: str


class ForkView(Struct):
    sequence: int
    position: int
    cause: Cause
    # What this sequence has there, and what the other has. None for one that has ended.
    own: ForkToken | None
    other: ForkToken | None


class SequenceLine(Struct):
    count: int
    replies: int
    fork: ForkView | None


def check_keeps_episodes(model: ServedModel, server_count: int) -> None:
    if model.link is None:
        cause = "it has no engine. Start it with --engine"
    elif server_count > 1:
        cause = "it has several processes. Start it without --api-server-count"
    elif not model.episodes.max_bytes:
        cause = "it has no memory for them. Raise --episode-memory-mib"
    else:
        return
    raise InvalidInput(f"This server keeps no episodes, since {cause}.")


def sequence_lines(episode: Episode, turns: list[list[Turn]]) -> list[SequenceLine]:
    """`turns` are those of each sequence."""
    lines = []
    for own, fork in zip(turns, episode.forks, strict=True):
        view = _fork_view(episode, fork, own[-1]) if fork else None
        lines.append(SequenceLine(own[-1].reply.count, len(own), view))
    return lines


def inherited_replies(first: Turn) -> list[Inherited]:
    """The replies that came back in a sequence's first request, and whose ids it has kept."""
    json = first.node.json() + b","
    found = []
    turn = first.follows
    while turn:
        if turn.reply.count <= first.start and json.startswith(turn.node.json() + b","):
            found.append(Inherited(turn.start, turn.reply.count, turn.sequence))
        turn = turn.follows
    return found[::-1]


def _fork_view(episode: Episode, fork: Fork, tip: Turn) -> ForkView:
    own = _token_at(episode.core, tip, fork.position)
    other = _token_at(episode.core, episode.tips[fork.sequence], fork.position)
    return ForkView(fork.sequence, fork.position, fork.cause, own, other)


def _token_at(core: Core, tip: Turn, position: int) -> ForkToken | None:
    if position >= tip.reply.count:
        return None
    token_id = tip.node.id_at(position)
    try:
        return ForkToken(token_id, core.vocabulary().bytes[token_id].decode())
    except (IndexError, UnicodeDecodeError):
        return ForkToken(token_id, "")
