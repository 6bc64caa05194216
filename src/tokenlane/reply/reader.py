"""`ReplyReader`: the sampled ids of one chat reply, as events.

The reader begins where the prompt ends, which may be inside reasoning or a call.
"""

from collections.abc import Iterable

from msgspec import Struct

from tokenlane.errors import InvalidInput
from tokenlane.prompt import Prompt, last_ids, tools_of, with_format
from tokenlane.reply.detokenizer import Reason, Stops, Stream
from tokenlane.reply.ends import reply_end_ids
from tokenlane.reply.events import Blocks, Delta, Event, Finish, PieceKind, Transcript
from tokenlane.reply.formats.format import ReplyFormat, as_json_list
from tokenlane.reply.formats.table import FORMATS
from tokenlane.reply.machine import Machine, machines_of
from tokenlane.reply.parser import Parser, Piece
from tokenlane.reply.scanner import GAP
from tokenlane.tokenizer.checks import check_ids
from tokenlane.tokenizer.core import Core

_CHARACTER_BYTES = 4


class ReplyRules(Struct, frozen=True, kw_only=True):
    """How a chat's reply is read, besides where it stops."""

    # By default, calls are parsed if the prompt has tools.
    parse_tools: bool | None = None
    # Whether stop strings see all that the model writes, and not only content.
    stop_anywhere: bool = False
    # Whether the reply ends as soon as anything follows its first call.
    single_call: bool = False
    include_reasoning: bool = True


class ReplyReader(Stream):
    """Ids pass the decoder, the parser and the stops, and leave as the events of blocks."""

    __slots__ = (
        "_passage",
        "_reasoning_since",
        "_reasoning_tokens",
        "_sentinels",
        "_skip_special",
        "blocks",
        "parser",
        "rules",
        "unparsed",
    )

    def __init__(self, core: Core, prompt: Prompt, stops: Stops, rules: ReplyRules) -> None:
        machine = _machine_for(core, prompt, rules)
        end_ids = reply_end_ids(core, machine.format)
        super().__init__(core, _last_text_ids(core, prompt), end_ids, stops)
        self.rules = rules
        self._skip_special = stops.skip_special_tokens
        self._sentinels = machine.sentinels
        self.blocks = Blocks()
        self.parser = Parser(machine, tools_of(prompt) or ())
        # With `stop_anywhere`, raw text that may begin a stop is kept from the parser here.
        self.unparsed = ""
        self._passage: tuple[PieceKind, frozenset[str]] | None = None
        _prime(self.parser, core, prompt)
        self._send_pieces()
        # The ids of reasoning that has ended, and how many ids came before the open reasoning.
        self._reasoning_tokens = 0
        self._reasoning_since = 0 if self.in_reasoning else None

    @property
    def reply_format(self) -> ReplyFormat:
        return self.parser.machine.format

    @property
    def in_reasoning(self) -> bool:
        return self.parser.state.in_reasoning

    @property
    def can_be_cut(self) -> bool:
        """Whether the ids so far end outside any character and any marker."""
        return not (self._decoder.pending or self.parser.state.held.strip())

    @property
    def reasoning_end_id(self) -> int | None:
        markers = self.parser.machine.format.reasoning_markers
        return self._core.added_ids.get(markers[1]) if markers else None

    @property
    def reasoning_tokens(self) -> int:
        """How many of the ids so far were reasoning, with its markers."""
        if self._reasoning_since is None:
            return self._reasoning_tokens
        return self._reasoning_tokens + self.token_count - self._reasoning_since

    def read(self, ids: int | Iterable[int]) -> list[Event]:
        if type(ids) is list and len(ids) == 1 and (text := self.take_plain(ids[0])):
            return [Delta(self.blocks.block, text)]
        checked = self._checked(ids)
        if self.finish_reason:
            return []
        take_plain = self.take_plain
        add_text = self.blocks.texts.append
        for token_id in checked:
            if text := take_plain(token_id):
                add_text(text)
                continue
            self._step(token_id)
            if self.finish_reason:
                return self._last_events()
        return self.blocks.take()

    def end(self, reason: Reason) -> list[Event]:
        if self.finish_reason:
            return []
        self._end(reason, "")
        return self._last_events()

    def _last_events(self) -> list[Event]:
        assert self.finish_reason
        self.blocks.close()
        finish = Finish(self.finish_reason, self.stop_reason, self.reasoning_tokens)
        return [*self.blocks.take(), finish]

    def _step(self, token_id: int) -> None:
        if self._take(token_id):
            self._end("stop", self._decode(token_id) if self._include_stop else "")
        else:
            self._parse(self._decode(token_id))
            if self.finish_reason:
                self._end("stop", "")
            else:
                self._choose_path()

    def _decode(self, token_id: int) -> str:
        """An id's raw text."""
        decoder = self._decoder
        text = self._texts[token_id] if token_id < len(self._texts) else None
        if text and not (decoder.pending or decoder.at_start):
            return text
        if sentinel := self._sentinels.by_id.get(token_id):
            decoder.at_start = False
            return decoder.flush() + sentinel
        if self.parser.awaits_tag and decoder.skips(token_id):
            # A key can make a tag that is a special token, as `<filename>` is for MiniMax.
            return self._core.spelling(token_id)
        if self.parser.state.held and decoder.skips(token_id):
            return GAP
        return decoder.push(token_id)

    def _parse(self, raw: str) -> None:
        parser = self.parser
        parser.feed(self._before_stop(raw) if self.rules.stop_anywhere else raw)
        if parser.pieces:
            self._send_pieces()
        if parser.state.in_reasoning is (self._reasoning_since is None):
            self._count_reasoning()

    def _count_reasoning(self) -> None:
        """The latest id has opened or closed the reasoning, and counts as part of it."""
        self._reasoning_tokens = self.reasoning_tokens
        self._reasoning_since = self.token_count - 1 if self.in_reasoning else None

    def _before_stop(self, raw: str) -> str:
        """Stops match the spelling of raw text. Give the raw text that they let through."""
        spell = self._sentinels.spell
        spelled = spell(raw)
        unsent = len(spelled)
        if not self._include_stop:
            unsent += len(self._stops.held)
        unsent -= len(self._until_stop(spelled))
        raw = self.unparsed + raw
        cut = len(raw)
        while cut and unsent > 0:
            cut -= 1
            unsent -= len(spell(raw[cut]))
        if self._stops.matched:
            self.unparsed = ""
            # A stop can begin inside a marker, whose first part is then plain text.
            return raw[:cut] + spell(raw[cut : cut + 1])[: max(-unsent, 0)]
        self.unparsed = raw[cut:]
        return raw[:cut]

    def _send_pieces(self) -> None:
        rules = self.rules
        blocks = self.blocks
        for kind, raw in self.parser.pieces:
            text = self._sentinels.spell(raw, self._skip_special and kind != "arguments")
            if rules.single_call and text and self._is_past_first_call(kind):
                self.finish_reason = self.finish_reason or "stop"
                # Whatever the parser still holds belongs to what is cut off.
                self.parser.forget()
                break
            if not rules.stop_anywhere:
                if self._stops.matched:
                    break
                if kind == "content":
                    text = self._until_stop(text)
                elif self._stops.held:  # No stop spans reasoning or a call.
                    blocks.add("content", self._stops.flush())
            if kind != "reasoning" or rules.include_reasoning:
                blocks.add(kind, text)
        self.parser.pieces.clear()

    def _is_past_first_call(self, kind: PieceKind) -> bool:
        return self.blocks.call_count > (1 if kind == "arguments" else 0)

    def _end(self, reason: str, raw: str) -> None:
        self.finish_reason = reason
        self._plain_texts = ()
        if not self._stops.matched:
            self._parse(raw + self._decoder.flush())
        was_cut = self._stops.matched is not None
        self.parser.feed(self.unparsed)
        self.parser.finish(is_complete=reason == "stop" and not was_cut)
        self._send_pieces()
        if not self.rules.stop_anywhere:
            self.blocks.add("content", self._stops.flush())
        cut_in_call = was_cut and self.rules.stop_anywhere and self.parser.in_call
        if self.finish_reason == "stop" and self.blocks.call_count and not cut_in_call:
            self.finish_reason = "tool_calls"

    def _choose_path(self) -> None:
        """Note whether ordinary tokens can now pass the parser and the stops by."""
        self._plain_texts = ()
        passage = self.parser.passage()
        if passage is None or self._decoder.pending or self._decoder.at_start:
            return
        kind, chars = passage
        if kind != self.blocks.kind or self._stops.held:
            return
        self._plain_texts = self._texts
        if passage != self._passage:
            self._passage = passage
            sees_stops = self.rules.stop_anywhere or kind == "content"
            self._special_chars = chars | self._stops.first_chars if sees_stops else chars


def ends_in_reasoning(core: Core, prompt: Prompt) -> bool:
    """Whether the prompt has opened the reply's reasoning."""
    return ReplyReader(core, prompt, Stops(), ReplyRules(parse_tools=False)).in_reasoning


def _machine_for(core: Core, prompt: Prompt, rules: ReplyRules) -> Machine:
    if not isinstance(prompt, Prompt):
        raise InvalidInput(
            f"prompt must be a Prompt, not {type(prompt).__name__}. Get one from Renderer.render "
            "or Prompt.from_ids.",
            param="prompt",
        )
    parse_tools = bool(tools_of(prompt) if rules.parse_tools is None else rules.parse_tools)
    machine = machines_of(core).get(prompt.reply_format, parse_tools)
    if parse_tools and not machine.format.calls:
        names = ", ".join(sorted(name for name, known in FORMATS.items() if known.calls))
        raise InvalidInput(
            "There are tools, but how this model writes a tool call is not known. Set "
            f"reply_format to a description or to one of: {names}. Or pass parse_tools=False "
            "to get calls as text.",
            param="reply_format",
        )
    return machine


def called_names(core: Core, prompt: Prompt, sampled: list[int]) -> set[str]:
    """The tools that a whole reply calls. A forced one may have been sampled as a JSON list."""
    # The caller may have sampled with any stops, so nothing ends the reply early here.
    stops = Stops(min_tokens=len(sampled))
    for each in (prompt, with_format(prompt, as_json_list(prompt.reply_format))):
        reader = ReplyReader(core, each, stops, ReplyRules(parse_tools=True))
        if calls := Transcript(reader.read(sampled) + reader.end("stop")).calls:
            return {call.block.name for call in calls}
    return set()


def _prime(parser: Parser, core: Core, prompt: Prompt) -> None:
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
        if state.draft:
            state.draft.borrowed = sum(map(len, state.draft.text))
        state.borrowed = len(state.held) + sum(
            map(len, state.unnamed.text if state.unnamed else ())
        )


def _last_text_ids(core: Core, prompt: Prompt) -> list[int]:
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
        machine.sentinels.as_sampled(start.rstrip()): start[len(start.rstrip()) :]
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
        sentinel = machine.sentinels.by_id.get(token_id)
        if sentinel or token_id in vocabulary.special_ids or token_id in core.end_ids:
            text += run.decode(errors="ignore") + (sentinel or core.spelling(token_id))
            run.clear()
            if sentinel in machine.skip_ends:  # As gpt-oss's `<|constrain|>`, it was in a head.
                boundary = earlier_boundary
            earlier_boundary = boundary
            if not sentinel:
                boundary = len(text)
        elif token_id < core.vocab_size:
            run += vocabulary.bytes[token_id]
    return text + run.decode(errors="ignore"), boundary


def _open_reasoning(machine: Machine, text: str) -> str:
    """With no known start of a turn, only reasoning markers can be trusted."""
    markers = machine.format.reasoning_markers
    at = text.rfind(machine.sentinels.as_sampled(markers[0])) if markers else -1
    return text[at:] if at >= 0 else ""
