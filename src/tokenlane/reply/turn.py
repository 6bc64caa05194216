"""What a prompt has already written of the assistant's turn."""

from tokenlane.prompt import Prompt, runs_of
from tokenlane.reply.machine import Machine
from tokenlane.reply.parser import Event, Parser
from tokenlane.tokenizer.checks import check_ids
from tokenlane.tokenizer.core import Core

_CHARACTER_BYTES = 4


def prime(parser: Parser, core: Core, prompt: Prompt) -> None:
    """Bring a parser to where the prompt ends.

    None of the prompt's text is sent. A call that it leaves open is, from its beginning,
    because a client cannot use the second half of a call.
    """
    form = parser.machine.format
    if form.reasoning or parser.machine.parse_tools:
        parser.state.padding, text = _turn_so_far(parser.machine, core, prompt)
        parser.feed(text)
    state, events = parser.state, parser.events
    if parser.in_call:
        del events[: _last_call(events)]
    else:
        events.clear()
        state.borrowed = len(state.held) + sum(
            map(len, state.unnamed.text if state.unnamed else ())
        )


def last_text_ids(core: Core, prompt: Prompt) -> list[int]:
    """The ids that the reply's first character may go on from.

    After an added token there are none: a new text begins, and SentencePiece's space goes.
    """
    ids = _last_ids(prompt, _CHARACTER_BYTES)
    return [] if ids and ids[-1] in core.added else ids


def _last_ids(prompt: Prompt, count: int) -> list[int]:
    """The end of `prompt.ids`, without building the rest."""
    ids: list[int] = []
    for run in reversed(runs_of(prompt)):
        ids[:0] = run.ids[len(ids) - count :]
        if len(ids) == count:
            break
    return ids


def _last_call(events: list[Event]) -> int:
    return max(at for at, (kind, _) in enumerate(events) if kind == "id")


def _turn_so_far(machine: Machine, core: Core, prompt: Prompt) -> tuple[str, str]:
    """The whitespace that may open the turn, and its marked text.

    It reads backwards in growing windows, so a long prompt costs no more than a short one.
    """
    starts = {
        machine.marks.mark(start.rstrip()): start[len(start.rstrip()) :]
        for start in machine.format.turn_starts
    }
    size = 8
    while True:
        ids = check_ids(_last_ids(prompt, size), core.sampled_limit, "prompt")
        text, boundary = _marked_text(machine, core, ids)
        ends = {at + len(s): starts[s] for s in starts if (at := text.rfind(s)) >= 0}
        end = max(ends, default=-1)
        if end >= boundary:
            return ends[end], text[end:]
        if boundary or len(ids) < size:
            return "", _open_reasoning(machine, text[boundary:])
        size *= 8


def _marked_text(machine: Machine, core: Core, ids: list[int]) -> tuple[str, int]:
    """The text, and where its last special token that is no marker ends. No turn spans that."""
    vocabulary, marks = core.vocabulary(), machine.marks.by_id
    text, boundary, run = "", 0, bytearray()
    for token_id in ids:
        if token_id in marks or token_id in vocabulary.special_ids or token_id in core.end_ids:
            text += run.decode(errors="ignore") + (marks.get(token_id) or core.spelling(token_id))
            boundary, run = boundary if token_id in marks else len(text), bytearray()
        elif token_id < core.vocab_size:
            run += vocabulary.bytes[token_id]
    return text + run.decode(errors="ignore"), boundary


def _open_reasoning(machine: Machine, text: str) -> str:
    """With no known start of a turn, only reasoning markers can be trusted."""
    markers = machine.format.reasoning_markers
    at = text.rfind(machine.marks.mark(markers[0])) if markers else -1
    return text[at:] if at >= 0 else ""
