"""What a prompt has already written of the assistant's turn."""

from tokenlane.prompt import Prompt, last_ids
from tokenlane.reply.machine import Machine
from tokenlane.reply.parser import Parser, Piece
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
    state, pieces = parser.state, parser.pieces
    if parser.in_call:
        del pieces[: _last_call(pieces)]
    else:
        pieces.clear()
        state.borrowed = len(state.held) + sum(
            map(len, state.unnamed.text if state.unnamed else ())
        )


def last_text_ids(core: Core, prompt: Prompt) -> list[int]:
    """The ids that the reply's first character may go on from.

    After an added token there are none: a new text begins, and SentencePiece's space goes.
    """
    ids = last_ids(prompt, _CHARACTER_BYTES)
    return [] if ids and ids[-1] in core.added else ids


def _last_call(pieces: list[Piece]) -> int:
    return max(at for at, (kind, _) in enumerate(pieces) if kind == "id")


def _turn_so_far(machine: Machine, core: Core, prompt: Prompt) -> tuple[str, str]:
    """The whitespace that may open the turn, and its raw text.

    It reads backwards in growing windows, so a long prompt costs no more than a short one.
    """
    starts = {
        machine.stand_ins.as_sampled(start.rstrip()): start[len(start.rstrip()) :]
        for start in machine.format.turn_starts
    }
    size = 8
    while True:
        ids = check_ids(last_ids(prompt, size), core.sampled_limit, "prompt")
        text, boundary = _raw_text(machine, core, ids)
        ends = {at + len(s): starts[s] for s in starts if (at := text.rfind(s)) >= 0}
        end = max(ends, default=-1)
        if end >= boundary:
            return ends[end], text[end:]
        if boundary or len(ids) < size:
            return "", _open_reasoning(machine, text[boundary:])
        size *= 8


def _raw_text(machine: Machine, core: Core, ids: list[int]) -> tuple[str, int]:
    """The text, and where its last special token that is no marker ends. No turn spans that."""
    vocabulary = core.vocabulary()
    text = ""
    boundary = 0
    # Where the boundary was before the latest added token.
    earlier_boundary = 0
    # The bytes of the ordinary tokens since the last added one.
    run = bytearray()
    for token_id in ids:
        stand_in = machine.stand_ins.by_id.get(token_id)
        if stand_in or token_id in vocabulary.special_ids or token_id in core.end_ids:
            text += run.decode(errors="ignore") + (stand_in or core.spelling(token_id))
            run.clear()
            if stand_in in machine.skip_ends:  # As gpt-oss's `<|constrain|>`, it was in a head.
                boundary = earlier_boundary
            earlier_boundary = boundary
            if not stand_in:
                boundary = len(text)
        elif token_id < core.vocab_size:
            run += vocabulary.bytes[token_id]
    return text + run.decode(errors="ignore"), boundary


def _open_reasoning(machine: Machine, text: str) -> str:
    """With no known start of a turn, only reasoning markers can be trusted."""
    markers = machine.format.reasoning_markers
    at = text.rfind(machine.stand_ins.as_sampled(markers[0])) if markers else -1
    return text[at:] if at >= 0 else ""
