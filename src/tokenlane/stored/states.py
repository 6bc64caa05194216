"""A reader's state as text, from which any process can go on.

It holds where the parser stands and what is held back, and nothing that has been sent. It comes
back from a client, so it is checked like any input.

A state names its format, and the token behind each sentinel that it holds. So it stays valid
when that format's row is edited.
"""

import json
import zlib
from typing import Annotated, Any, Literal

import msgspec

from tokenlane.errors import InvalidInput
from tokenlane.reply.arguments.loose import Short
from tokenlane.reply.detokenizer import Detokenizer
from tokenlane.reply.events import Blocks
from tokenlane.reply.parser_state import ParserState, SavedCount
from tokenlane.reply.reader import ReplyReader
from tokenlane.reply.scanner import CODES
from tokenlane.stored import states_v1

# The format in which a stream reads calls. Up to version 2, a reply under a grammar was read in
# either one. Such a stream goes on in that way until its text shows which it is.
Calls = Literal["own", "json_list", "either"]
_BEFORE_THE_ANSWER = ("opening", "thinking", "reasoning")


class _Saved(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    # A checksum of what gives the state its meaning.
    setup: int
    token_count: SavedCount
    # Later versions changed only how a parser is saved, so the state of plain text is still 1.
    version: Literal[1, 2, 3] = 1
    pending: Annotated[bytes, msgspec.Meta(max_length=3)] = b""
    borrowed: bool = False
    at_start: bool = False
    held: Short = ""
    finish_reason: Literal["stop", "tool_calls", "length", "abort", "error"] | None = None
    parser: ParserState | None = None
    unparsed: Short = ""
    call_count: SavedCount = 0
    calls: Calls = "own"
    # The token id behind each sentinel's code.
    sentinels: dict[int, SavedCount] = msgspec.field(default={}, name="stand_ins")


def save(stream: Detokenizer | ReplyReader, calls: Calls = "own") -> str:
    """Call it after the events have been taken. The text is ASCII."""
    decoder = stream._decoder
    saved = _Saved(
        setup=_checksum(stream),
        token_count=stream.token_count,
        pending=decoder.pending,
        borrowed=decoder.borrowed,
        at_start=decoder.at_start,
        held=stream._stops.held,
        finish_reason=stream.finish_reason,  # type: ignore[arg-type]
    )
    if isinstance(stream, ReplyReader):
        saved.version = 3
        saved.calls = calls
        saved.parser = stream.parser.state
        saved.unparsed = stream.unparsed
        saved.call_count = stream.blocks.call_count
        raw = _to_json(saved, ensure_ascii=False)
        by_id = stream.parser.machine.sentinels.by_id
        saved.sentinels = {ord(char): token_id for token_id, char in by_id.items() if char in raw}
    return _to_json(saved, ensure_ascii=True)


def calls_of(state: str) -> Calls:
    return _from_json(state).calls


def goes_on_as_list(trial: ReplyReader, state: str, ids: list[int]) -> bool:
    """For a state of "either" format: whether a new reader of JSON lists must take these ids."""
    resume(trial, state)
    trial.read(ids)
    found = trial.parser.state
    may_be_list = found.unnamed or (found.mode == "opening" and "[" in found.held)
    return bool(trial.blocks.call_count or may_be_list)


def is_undecided(reader: ReplyReader) -> bool:
    return reader.parser.state.mode in _BEFORE_THE_ANSWER and not reader.blocks.call_count


def resume(stream: Detokenizer | ReplyReader, state: str) -> None:
    """Move a new stream to a saved state. It needs the same options, but not the prompt's ids."""
    saved = _from_json(state)
    if isinstance(stream, ReplyReader) and saved.version == 1:
        saved = _from_version_1(saved, stream)
    if saved.setup != _checksum(stream) or (saved.held and not stream._stops.stops):
        raise _refusal("is from a stream with another model, format or stops")
    if isinstance(stream, ReplyReader):
        _resume_parser(stream, _with_todays_sentinels(saved, stream))
    stream._decoder.pending = saved.pending
    stream._decoder.borrowed = saved.borrowed
    stream._decoder.at_start = saved.at_start
    stream._stops.held = saved.held
    stream.token_count = saved.token_count
    stream.finish_reason = saved.finish_reason


def _resume_parser(reader: ReplyReader, saved: _Saved) -> None:
    if saved.parser is None or not reader.parser.go_to(saved.parser):
        raise _refusal("is damaged")
    reader.unparsed = saved.unparsed
    reader.blocks = Blocks(saved.call_count)


def _from_version_1(saved: _Saved, reader: ReplyReader) -> _Saved:
    """A state that fits no format comes back as it is, and its checksum then gets it refused."""
    machine = reader.parser.machine
    for row in states_v1.rows_for(machine.format):
        if saved.setup == _checksum(reader, states_v1.description(row)):
            sentinels = states_v1.sentinels(row, reader._core, machine.parse_tools)
            return msgspec.structs.replace(saved, setup=_checksum(reader), sentinels=sentinels)
    return saved


def _with_todays_sentinels(saved: _Saved, reader: ReplyReader) -> _Saved:
    """Sentinels are numbered by the format's markers, which may have changed since."""
    by_id = reader.parser.machine.sentinels.by_id
    changes: dict[int, str] = {}
    for code, token_id in saved.sentinels.items():
        if code not in CODES or token_id not in reader._core.added:
            raise _refusal("is damaged")
        # A token that is no longer a marker becomes its text.
        todays = by_id.get(token_id) or json.dumps(reader._core.spelling(token_id))[1:-1]
        if todays != chr(code):
            changes[code] = todays
    if not changes:
        return saved
    return _from_json(_to_json(saved, ensure_ascii=False).translate(changes))


def _to_json(saved: _Saved, *, ensure_ascii: bool) -> str:
    # msgspec's own JSON refuses the surrogates of raw text.
    return json.dumps(msgspec.to_builtins(saved), separators=(",", ":"), ensure_ascii=ensure_ascii)


def _from_json(state: str) -> _Saved:
    try:
        fields = json.loads(state)
        if type(fields) is dict and type(fields.get("stand_ins")) is dict:
            fields["stand_ins"] = {int(code): i for code, i in fields["stand_ins"].items()}
        if type(fields) is dict and fields.get("version", 1) in (1, 2):
            fields["calls"] = _old_calls(fields)
        saved = msgspec.convert(fields, _Saved)
        saved.held.encode()
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise _refusal("is damaged") from None
    return saved


def _old_calls(fields: dict[str, Any]) -> Calls:
    parser = fields.get("parser")
    if type(parser) is not dict:
        return "own"
    if parser.pop("in_json_list", False):
        return "json_list"
    return "either" if parser.get("mode", "opening") in _BEFORE_THE_ANSWER else "own"


def _checksum(stream: Detokenizer | ReplyReader, format_text: str | None = None) -> int:
    """The format counts by its name, unless another text is given for it."""
    settings = [stream._core.vocab_size, stream._stops.stops, stream._include_stop]
    parts = list(map(repr, settings))
    if isinstance(stream, ReplyReader):
        machine = stream.parser.machine
        parts.append(format_text or repr(machine.format.name))
        parts += [repr(machine.parse_tools), repr(stream.rules.stop_anywhere)]
    return zlib.crc32(f"[{', '.join(parts)}]".encode())


def _refusal(fault: str) -> InvalidInput:
    return InvalidInput(
        f"stream_state {fault}. Send back the last stream_state unchanged, with the same request.",
        param="stream_state",
    )
