"""`ReplyReader`: the sampled ids of one chat reply, as events."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from tokenlane.errors import InvalidInput
from tokenlane.prompt import Prompt, tools_of, with_format
from tokenlane.reply.detokenizer import Reason, Stops, Stream
from tokenlane.reply.events import Blocks, Delta, Event, Finish, Transcript
from tokenlane.reply.formats.format import ReplyFormat, as_json_list
from tokenlane.reply.formats.table import FORMATS
from tokenlane.reply.machine import Machine, machines_of
from tokenlane.reply.parser import Kind, Parser
from tokenlane.reply.scanner import GAP
from tokenlane.reply.turn import last_text_ids, prime
from tokenlane.tokenizer.core import Core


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
    """Ids pass the decoder, the parser and the stops, and leave as the events of blocks.

    Most tokens only add to the open block, and two shortcuts serve them:

    - A token of `_plain_texts` that has none of `_parser_chars` skips the parser.
    - A token of `quick_texts` that has none of `special_chars` also skips the stops.

    Both tables are empty while anything is held back.
    """

    __slots__ = (
        "_parser_chars",
        "_passage",
        "_plain_texts",
        "_reasoning_since",
        "_reasoning_tokens",
        "_skip_special",
        "_stand_ins",
        "blocks",
        "parser",
        "quick_texts",
        "rules",
        "special_chars",
        "unparsed",
    )

    def __init__(self, core: Core, prompt: Prompt, stops: Stops, rules: ReplyRules) -> None:
        machine = _machine_for(core, prompt, rules)
        end_ids = core.end_ids | format_end_ids(core, machine.format.ends)
        super().__init__(core, last_text_ids(core, prompt), end_ids, stops)
        self.rules = rules
        self._skip_special = stops.skip_special_tokens
        self._stand_ins = machine.stand_ins
        self.blocks = Blocks()
        self.parser = Parser(machine, tools_of(prompt) or ())
        # With `stop_anywhere`, raw text that may begin a stop is kept from the parser here.
        self.unparsed = ""
        self._passage: tuple[Kind, frozenset[str]] | None = None
        self._plain_texts: Sequence[str | None] = ()
        self.quick_texts: Sequence[str | None] = ()
        self._parser_chars = self.special_chars = frozenset[str]()
        prime(self.parser, core, prompt)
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

    def read(self, ids: list[int]) -> list[Event]:
        if len(ids) == 1 and type(ids[0]) is int and 0 <= ids[0] < len(self.quick_texts):
            text = self.quick_texts[ids[0]]
            if text and self.special_chars.isdisjoint(text):
                self.token_count += 1
                return [Delta(self.blocks.block, text)]
        return self.read_each(ids)

    def read_each(self, ids: int | Iterable[int]) -> list[Event]:
        """`read`, for ids of any type, without the quickest shortcut."""
        checked = self._checked(ids)
        if self.finish_reason:
            return []
        for token_id in checked:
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
            return
        text = self._plain_texts[token_id] if token_id < len(self._plain_texts) else None
        if text and self._passage and self._parser_chars.isdisjoint(text):
            kind = self._passage[0]
            self.blocks.add(kind, self._until_stop(text) if kind == "content" else text)
        else:
            self._parse(text or self._decode(token_id))
            self._choose_path()
        if self.finish_reason:
            self._end("stop", "")
        else:
            self.quick_texts = () if self._stops.held else self._plain_texts

    def _decode(self, token_id: int) -> str:
        """An id's raw text."""
        decoder = self._decoder
        text = self._texts[token_id] if token_id < len(self._texts) else None
        if text and not (decoder.pending or decoder.at_start):
            return text
        if stand_in := self._stand_ins.by_id.get(token_id):
            decoder.at_start = False
            return decoder.flush() + stand_in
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
        spell = self._stand_ins.spell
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
            text = self._stand_ins.spell(raw, self._skip_special and kind != "arguments")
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

    def _is_past_first_call(self, kind: Kind) -> bool:
        return self.blocks.call_count > (1 if kind == "arguments" else 0)

    def _end(self, reason: str, raw: str) -> None:
        self.finish_reason = reason
        self.quick_texts = ()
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
        """Note whether ordinary tokens can now pass the parser by."""
        self._plain_texts = ()
        passage = self.parser.passage()
        if passage is None or self._decoder.pending or self._decoder.at_start:
            return
        kind, chars = passage
        if kind != self.blocks.kind:
            return
        # Text that is held for a stop must go out before any text of another kind.
        if self._stops.held and (self.rules.stop_anywhere or kind != "content"):
            return
        self._plain_texts = self._texts
        if passage != self._passage:
            self._passage = passage
            with_stops = chars | self._stops.first_chars
            self._parser_chars = with_stops if self.rules.stop_anywhere else chars
            self.special_chars = with_stops if kind == "content" else self._parser_chars


def format_end_ids(core: Core, ends: Iterable[str]) -> set[int]:
    """The ids of those of a format's `ends` that this vocabulary has."""
    return {core.added_ids[end] for end in ends if end in core.added_ids}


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
