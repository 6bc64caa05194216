"""A stream's state as text, from which any process can go on.

It holds where the parser stands and what is held back, and nothing that has been sent. It comes
back from a client, so it is checked like any input.
"""

import json
import zlib
from typing import Annotated, Literal

import msgspec

from tokenlane.errors import InvalidInput
from tokenlane.reply.arguments.loose import Short
from tokenlane.reply.deltas import Transcript
from tokenlane.reply.detokenizer import Detokenizer
from tokenlane.reply.parser_state import Count, ParserState
from tokenlane.reply.reply_stream import ReplyStream


class _Saved(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    setup: int
    token_count: Count
    pending: Annotated[bytes, msgspec.Meta(max_length=3)] = b""
    borrowed: bool = False
    at_start: bool = False
    held: Short = ""
    finish_reason: Literal["stop", "tool_calls", "length", "abort", "error"] | None = None
    parser: ParserState | None = None
    unparsed: Short = ""
    call_count: Count = 0


def save(stream: Detokenizer | ReplyStream) -> str:
    """Call it after a `push`. The text is ASCII."""
    decoder = stream._decoder
    saved = _Saved(
        setup=_setup(stream),
        token_count=stream.token_count,
        pending=decoder.pending,
        borrowed=decoder.borrowed,
        at_start=decoder.at_start,
        held=stream._stops.held,
        finish_reason=stream.finish_reason,  # type: ignore[arg-type]
    )
    if isinstance(stream, ReplyStream):
        saved.parser, saved.unparsed = stream._parser.state, stream._unparsed
        saved.call_count = stream._transcript.call_count
    # msgspec's own JSON refuses the surrogates of marked text.
    return json.dumps(msgspec.to_builtins(saved), separators=(",", ":"))


def resume(stream: Detokenizer | ReplyStream, state: str) -> None:
    """Move a new stream to a saved state. It needs the same options, but not the prompt's ids."""
    saved = _read(state)
    if saved.setup != _setup(stream) or (saved.held and not stream._stops.stops):
        raise _refusal("is from a stream with another model, format or stops")
    decoder = stream._decoder
    decoder.pending, decoder.borrowed = saved.pending, saved.borrowed
    decoder.at_start, stream._stops.held = saved.at_start, saved.held
    stream.token_count, stream.finish_reason = saved.token_count, saved.finish_reason
    if isinstance(stream, ReplyStream):
        if saved.parser is None or not stream._parser.can_be_in(saved.parser):
            raise _refusal("is damaged")
        stream._parser.state, stream._unparsed = saved.parser, saved.unparsed
        stream._transcript = Transcript(saved.call_count)


def _read(state: str) -> _Saved:
    try:
        saved = msgspec.convert(json.loads(state), _Saved)
        saved.held.encode()
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise _refusal("is damaged") from None
    return saved


def _setup(stream: Detokenizer | ReplyStream) -> int:
    """A fingerprint of what gives a state its meaning."""
    setup: list[object] = [stream._core.vocab_size, stream._stops.stops, stream._include_stop]
    if isinstance(stream, ReplyStream):
        machine = stream._parser.machine
        setup += [machine.format, machine.parse_tools, stream._stop_anywhere]
    return zlib.crc32(repr(setup).encode())


def _refusal(fault: str) -> InvalidInput:
    return InvalidInput(
        f"stream_state {fault}. Send back the last stream_state unchanged, with the same request.",
        param="stream_state",
    )
