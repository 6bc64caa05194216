"""`ReplyStream`: one request's sampled ids to an OpenAI message."""

from collections.abc import Iterable, Sequence
from typing import Any

from tokenlane.errors import InvalidInput
from tokenlane.formats.table import FORMATS
from tokenlane.prompt import Prompt, tools_of
from tokenlane.reply.deltas import Delta, Transcript, arguments_delta
from tokenlane.reply.machine import Machine, machines_of
from tokenlane.reply.marks import GAP
from tokenlane.reply.parser import Kind, Parser
from tokenlane.reply.stream import Reason, Stream, check_reason
from tokenlane.reply.turn import last_text_ids, prime
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of


class ReplyStream(Stream):
    """Streams deltas of reasoning, content and tool calls.

    Calls are parsed if the prompt has tools, unless `parse_tools` says otherwise. Stop strings
    look only at content, unless `stop_anywhere` has them look at all that the model writes.
    """

    __slots__ = (
        "_kind",
        "_marks",
        "_parser",
        "_parser_wakes",
        "_parts",
        "_passage",
        "_plain",
        "_skip_special",
        "_stop_anywhere",
        "_transcript",
        "_unparsed",
        "_wakes",
    )

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
        *,
        skip_special_tokens: bool = True,
        stop: str | Iterable[str] | None = (),
        stop_token_ids: Iterable[int] | None = (),
        min_tokens: int = 0,
        include_stop_str_in_output: bool = False,
        ignore_eos: bool = False,
        stop_anywhere: bool = False,
        parse_tools: bool | None = None,
    ) -> None:
        core = core_of(tokenizer)
        machine = _machine_for(core, prompt, parse_tools)
        format_ends = {core.added_ids[end] for end in machine.format.ends if end in core.added_ids}
        super().__init__(
            core,
            last_text_ids(core, prompt),
            core.end_ids | format_ends,
            skip_special_tokens=skip_special_tokens,
            stop=stop,
            stop_token_ids=stop_token_ids,
            min_tokens=min_tokens,
            include_stop_str_in_output=include_stop_str_in_output,
            ignore_eos=ignore_eos,
        )
        self._skip_special, self._stop_anywhere = skip_special_tokens, stop_anywhere
        self._marks, self._transcript = machine.marks, Transcript()
        self._parser = Parser(machine, tools_of(prompt) or ())
        prime(self._parser, core, prompt)
        self._send_events()
        # With `stop_anywhere`: marked text that may begin a stop, and so is kept from the parser.
        self._unparsed = ""
        # Two short cuts. A token of `_plain` with none of `_parser_wakes` needs no parsing, and one
        # of `_quick` with none of `_wakes` cannot touch a stop either. Both go to `_parts`.
        self._plain: Sequence[str | None] = ()
        self._passage: tuple[Kind, frozenset[str]] | None = None
        self._kind: Kind = "content"
        self._parts: list[str] = []
        self._wakes = self._parser_wakes = frozenset[str]()

    @property
    def message(self) -> dict[str, Any]:
        """The OpenAI message that the deltas so far add up to."""
        return self._transcript.message()

    @property
    def in_reasoning(self) -> bool:
        """Whether reasoning is open after the prompt and the ids so far."""
        return self._parser.state.in_reasoning

    @property
    def reasoning_end_id(self) -> int | None:
        """The id that leads from reasoning to the answer, if that takes a single token."""
        markers = self._parser.machine.format.reasoning_markers
        return self._core.added_ids.get(markers[1]) if markers else None

    def push(self, ids: int | Iterable[int]) -> list[Delta]:
        """The new deltas. After the end there are none."""
        one = ids[0] if type(ids) is list and len(ids) == 1 else ids
        if type(one) is int and 0 <= one < len(self._quick):
            text = self._quick[one]
            if text and self._wakes.isdisjoint(text):
                self.token_count += 1
                self._parts.append(text)
                if self._kind == "arguments":
                    return [arguments_delta(self._transcript.call_count - 1, text)]
                return [{self._kind: text}]
        for token_id in self._checked(one if type(one) is int else ids):
            if self.finish_reason:
                break
            self._step(token_id)
        return self._transcript.take_deltas()

    def finish(self, reason: Reason = "length") -> list[Delta]:
        """End the stream, and give what was held back."""
        check_reason(reason)
        if not self.finish_reason:
            self._end(reason, "")
        return self._transcript.take_deltas()

    def _step(self, token_id: int) -> None:
        if self._take(token_id):
            self._end("stop", self._decode(token_id) if self._include_stop else "")
            return
        text = self._plain[token_id] if token_id < len(self._plain) else None
        if text and self._parser_wakes.isdisjoint(text):
            kind = self._kind
            self._transcript.add(kind, self._until_stop(text) if kind == "content" else text)
        else:
            self._parse(text or self._decode(token_id))
            self._choose_path()
        if self.finish_reason:
            self._end("stop", "")
        self._quick = () if self._stops.held or self.finish_reason else self._plain

    def _decode(self, token_id: int) -> str:
        decoder = self._decoder
        text = self._texts[token_id] if token_id < len(self._texts) else None
        if text and not (decoder.pending or decoder.at_start):
            return text
        if mark := self._marks.by_id.get(token_id):
            decoder.at_start = False
            return decoder.flush() + mark
        if self._parser.state.held and decoder.skips(token_id):
            return GAP
        return decoder.push(token_id)

    def _parse(self, text: str) -> None:
        self._parser.feed(self._before_stop(text) if self._stop_anywhere else text)
        if self._parser.events:
            self._send_events()

    def _before_stop(self, text: str) -> str:
        """Stops match the spelling of marked text. Give the marked text that they let through."""
        spelled, spell = self._marks.spell(text), self._marks.spell
        unsent = len(spelled) + (0 if self._include_stop else len(self._stops.held))
        unsent -= len(self._until_stop(spelled))
        text = self._unparsed + text
        cut = len(text)
        while cut and unsent > 0:
            cut -= 1
            unsent -= len(spell(text[cut]))
        if self._stops.matched:
            self._unparsed = ""
            # A stop can begin inside a marker, whose first part is then plain text.
            return text[:cut] + spell(text[cut : cut + 1])[: max(-unsent, 0)]
        self._unparsed = text[cut:]
        return text[:cut]

    def _send_events(self) -> None:
        events, add = self._parser.events, self._transcript.add
        for kind, marked in events:
            text = self._marks.spell(marked, self._skip_special and kind != "arguments")
            if self._stop_anywhere:
                add(kind, text)
            elif self._stops.matched:
                break
            elif kind == "content":
                add(kind, self._until_stop(text))
            else:
                if self._stops.held:  # No stop spans reasoning or a call.
                    add("content", self._stops.flush())
                add(kind, text)
        events.clear()

    def _end(self, reason: str, text: str) -> None:
        self.finish_reason, self._quick = reason, ()
        if not self._stops.matched:
            self._parse(text + self._decoder.flush())
        was_cut = self._stops.matched is not None
        self._parser.feed(self._unparsed)
        self._parser.finish(is_complete=reason == "stop" and not was_cut)
        self._send_events()
        if not self._stop_anywhere:
            self._transcript.add("content", self._stops.flush())
        cut_in_call = was_cut and self._stop_anywhere and self._parser.in_call
        if self.finish_reason == "stop" and self._transcript.call_count and not cut_in_call:
            self.finish_reason = "tool_calls"

    def _choose_path(self) -> None:
        """Note whether ordinary tokens can now pass the parser by."""
        passage = self._parser.passage()
        # Text that is held for a stop must go out before any text of another kind.
        if passage and self._stops.held and (self._stop_anywhere or passage[0] != "content"):
            passage = None
        if passage is None or self._decoder.pending or self._decoder.at_start:
            self._plain = ()
            return
        self._plain, self._parts = self._texts, self._transcript.parts[passage[0]]
        if passage != self._passage:
            self._passage = self._kind, wakes = passage
            with_stops = wakes | self._stops.first_chars
            self._parser_wakes = with_stops if self._stop_anywhere else wakes
            self._wakes = with_stops if self._kind == "content" else self._parser_wakes


def _machine_for(core: Core, prompt: Prompt, parse_tools: bool | None) -> Machine:
    if not isinstance(prompt, Prompt):
        raise InvalidInput(
            f"prompt must be a Prompt, not {type(prompt).__name__}. Get one from Renderer.render "
            "or Prompt.from_ids.",
            param="prompt",
        )
    wanted = bool(tools_of(prompt) if parse_tools is None else parse_tools)
    machine = machines_of(core).get(prompt.reply_format, wanted)
    if wanted and not machine.format.calls:
        names = ", ".join(sorted(name for name, known in FORMATS.items() if known.calls))
        raise InvalidInput(
            "There are tools, but how this model writes a tool call is not known. Set "
            f"reply_format to a description or to one of: {names}. Or pass parse_tools=False "
            "to get calls as text.",
            param="reply_format",
        )
    return machine
