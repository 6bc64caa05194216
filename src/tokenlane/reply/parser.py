"""Raw text to reasoning, content and tool calls. `rules.py` lists the modes.

Nothing that a model writes makes it raise. A marker that no plausible call follows is text. Once a
call has begun, what cannot be read stays in its arguments as written, so that they do not parse.
"""

import os
import re
from collections.abc import Sequence
from functools import cached_property, partial
from json.encoder import encode_basestring
from typing import Any

from tokenlane.reply.arguments.elements import Elements
from tokenlane.reply.arguments.json_text import Envelope, JsonValue, Wrapper
from tokenlane.reply.arguments.loose import Loose
from tokenlane.reply.arguments.value import Value
from tokenlane.reply.events import PieceKind
from tokenlane.reply.machine import Machine
from tokenlane.reply.parser_state import (
    ArgumentsReader,
    DraftedCalls,
    ParserState,
    Unnamed,
    holds,
    key_of,
    ungarbled,
)
from tokenlane.reply.rules import FALLS_TO
from tokenlane.reply.scanner import SPACES, Marker, Rule
from tokenlane.tools import DeclaredTools

# The text of a piece is raw.
Piece = tuple[PieceKind, str]

_TYPES = {"string": ["string"], "json": ["array", "boolean", "null", "number", "object"]}
_IN_CALL = ("body", "pairs", "new_value", "value", "closing", "last_value", "broken")
# A longer row of closers inside a value is text.
_MAX_CLOSERS = 256
# More whitespace than this after a draft is an answer.
_MAX_SPACES = 256
_ESCAPED = frozenset('"\\' + "".join(map(chr, range(32))))
_JSON_SYNTAX = frozenset('"{}[]<`')


class Parser:
    def __init__(self, machine: Machine, tools: Sequence[Any]) -> None:
        self.machine = machine
        self._scanners = machine.scanners
        self._format = machine.format
        self._given_tools = tools
        self._tools = DeclaredTools(tools)
        self.state = ParserState()
        self.pieces: list[Piece] = []

    def feed(self, text: str, final: bool = False) -> None:
        state = self.state
        text, state.held = state.held + text, ""
        while text := self._unpad(text) if state.padding else text:
            text = self._read(state.body, text) if state.body else self._scan(text, final)

    def finish(self, is_complete: bool) -> None:
        """`is_complete` if the model ended the reply itself, so that a call may be closed."""
        state = self.state
        if state.in_reasoning or state.draft:
            self.feed("", final=True)
            self._end_draft(is_complete)
        if state.mode in ("new_value", "value"):
            state.mode = "last_value"
        elif state.mode == "closing" and state.held.isspace():
            state.closers += state.held
            state.held = ""
        self.feed("", final=True)
        if state.mode == "closing" and is_complete:
            self._end_unclosed_value()
        elif state.mode == "closing":
            self._reopen_value()
        if state.unnamed:
            self._abandon(state.unnamed)
        elif isinstance(state.body, Envelope):
            self._write(state.body.flush(self._format))
        elif reader := state.body or state.value:
            self._write(reader.flush())
        if is_complete:
            self._end_call()
        elif state.wrapper:
            self._send(state.wrapper.flush())

    @property
    def in_call(self) -> bool:
        return self.state.mode in _IN_CALL and not self.state.unnamed

    @property
    def awaits_tag(self) -> bool:
        """Whether the text so far ends in the marker that precedes an element's tag."""
        draft, tags = self.state.draft, self.machine.tags
        body = draft.trial.body if draft else self.state.body
        return isinstance(body, Elements) and tags is not None and body.held.endswith(tags.prefix)

    def go_to(self, state: ParserState) -> bool:
        """Take over a state from outside, and say whether this parser can go on from it."""
        self.state = state
        if draft := state.draft:
            is_between = state.mode in ("draft", "opening", "content")
            if draft.trial.draft or not (is_between and self._trial.go_to(draft.trial)):
                return False
        elif state.mode == "draft":
            return False
        if isinstance(state.body, Elements) and not self.machine.tags:
            return False
        if state.mode == "body":
            return state.body is not None and self.machine.parse_tools
        return state.mode in self._scanners.rules and not (state.body or state.unnamed)

    def forget(self) -> None:
        """Drop the open call and whatever is held back."""
        self.state = ParserState(mode="content")

    def passage(self) -> tuple[PieceKind, frozenset[str]] | None:
        """If text now passes through unchanged: as what, and which characters end that."""
        state = self.state
        if state.held or state.padding or state.borrowed:
            return None
        if state.unnamed or state.wrapper or state.draft:
            return None
        if state.mode == "content" or state.mode == "reasoning":
            return state.mode, self._scanners[state.mode].first_chars
        if state.mode == "value" and state.value and state.value.is_string:
            return "arguments", self._chars_ending_value
        body = state.body
        if isinstance(body, Loose) and body.open_quote and not body.held:
            return "arguments", _ESCAPED | {body.open_quote[0]}
        if isinstance(body, Elements) and body.value and body.value.is_string and not body.held:
            return "arguments", self._chars_ending_element
        if isinstance(body, Envelope):
            body = body.item if body.passing else None
        if isinstance(body, JsonValue) and (body.in_string or body.depth) and not body.escaped:
            return "arguments", _ESCAPED if body.in_string else _JSON_SYNTAX
        return None

    @cached_property
    def _trial(self) -> "Parser":
        return Parser(self.machine, self._given_tools)

    @cached_property
    def _chars_ending_value(self) -> frozenset[str]:
        return _ESCAPED | self._scanners["value"].first_chars

    @cached_property
    def _chars_ending_element(self) -> frozenset[str]:
        assert self.machine.tags
        return _ESCAPED | {self.machine.tags.prefix[0]}

    def _holds(self, rule: Rule, match: re.Match[str]) -> bool:
        return holds(rule, match, self.state, self._tools)

    def _unpad(self, text: str) -> str:
        state = self.state
        if " " in state.padding:
            rest = text.lstrip(SPACES)
        else:
            rest = text[: len(state.padding)].lstrip("\n") + text[len(state.padding) :]
            state.padding = state.padding[len(text) :]
        if rest:
            state.padding = ""
        return rest

    def _scan(self, text: str, final: bool) -> str:
        """Take one step, and give the text that is left."""
        state = self.state
        scanner = self._scanners[state.mode]
        end, at_marker = scanner.find(text, final)
        if end and state.mode in FALLS_TO:
            self._fall()
            return text
        if end and state.mode == "draft":
            return self._try_as_calls(text[:end]) + text[end:]
        if end:
            self._emit(text[:end])
        if not at_marker:
            state.held = text[end:]
            return ""
        if found := scanner.match(text, end, self._holds):
            self._act(*found)
            # A draft holds its own marker.
            return text[end if found[0].action == "draft" else found[1].end() :]
        # No condition holds, so what looked like a marker is text.
        if state.mode in FALLS_TO:
            self._fall()
            return text
        self._emit(text[end])
        return text[end + 1 :]

    def _fall(self) -> None:
        if self.state.mode == "closing":
            self._reopen_value()
        else:
            self.state.mode = FALLS_TO[self.state.mode]

    def _emit(self, text: str) -> None:
        state = self.state
        if state.value:
            self._write(state.value.write(text))
        elif state.mode == "broken":
            self._write(text)
        elif state.draft and text.isspace() and len(state.draft.spaces + text) <= _MAX_SPACES:
            state.draft.spaces += text
        else:
            self._release_draft()
            text, state.borrowed = text[state.borrowed :], max(state.borrowed - len(text), 0)
            self.pieces.append(("reasoning" if state.in_reasoning else "content", text))

    def _act(self, marker: Marker, match: re.Match[str]) -> None:
        state = self.state
        if marker.action not in ("answer", "drop"):
            self._release_draft()
        if marker.action == "draft":
            state.mode, state.draft = "draft", DraftedCalls(ParserState(mode="content"))
            return
        if marker.action == "call":
            if state.value:
                self._end_unclosed_value()
            self._end_call()
            self._begin_call(marker, match)
            return
        state.padding, state.borrowed = marker.padding, 0
        match marker.action:
            case "think":
                state.mode, state.in_reasoning = "thinking", True
            case "answer":
                state.mode, state.in_reasoning, state.has_reasoned = "opening", False, True
            case "mention":
                state.mentions_opener = bool(marker.rule.body)
                # It is spelled out here, so that a special token is not left out later.
                self._emit(self.machine.sentinels.spell(match[0]))
            case "pair" if state.value and state.is_doubtful:
                self._end_unclosed_value()
                self._write(match[0])
            case "pair":
                self._close_value()
                self._begin_value(key_of(match), marker.rule.body)
            case "end_value":
                self._close_value()
                state.padding = " "
            case "maybe_close" if state.value and state.value.is_whole():
                self._close_value()
                self._end_call()
                state.mode, state.padding = "between", " "
            case "maybe_close":
                state.mode = "closing"
                state.closers += match[0]
                if len(state.closers) > _MAX_CLOSERS:
                    self._reopen_value()
            case "doubt":
                state.is_doubtful = True
                self._emit(match[0])
            case "close" | "leave":
                self._end_call()
                state.mode, state.padding = "between" if marker.action == "close" else "after", " "

    def _try_as_calls(self, text: str) -> str:
        """Add to the draft until prose shows that it is reasoning. Give the text that is left."""
        state = self.state
        draft = state.draft
        assert draft
        self._trial.state = draft.trial
        taken = 0
        is_prose = False
        # With a character at a time, the place of the prose does not depend on the chunks.
        while taken < len(text) and not is_prose:
            self._trial.feed(text[taken])
            taken += 1
            is_prose = self._trial_has_prose()
        draft.text.append(text[:taken])
        borrowed = min(state.borrowed, taken)
        draft.borrowed += borrowed
        state.borrowed -= borrowed
        if not is_prose:
            return ""
        # What the trial holds back may begin another call.
        again = draft.trial.held
        draft.text = ["".join(draft.text).removesuffix(again)]
        self._release_draft()
        return again + text[taken:]

    def _trial_has_prose(self) -> bool:
        trial, spell = self._trial, self.machine.sentinels.spell
        pieces, trial.pieces = trial.pieces, []
        has_words = any(kind == "content" and spell(raw).strip() for kind, raw in pieces)
        return has_words or trial.state.in_reasoning

    def _release_draft(self) -> None:
        """Something has followed it, so it is reasoning."""
        state = self.state
        if draft := state.draft:
            state.draft = None
            state.mode = "reasoning" if state.mode == "draft" else state.mode
            self.pieces.append(("reasoning", "".join(draft.text)[draft.borrowed :]))
            self.pieces.append(("content", draft.spaces))

    def _end_draft(self, is_complete: bool) -> None:
        state = self.state
        draft = state.draft
        if draft is None:
            return
        self._trial.state = draft.trial
        is_cut = self._trial.in_call and not is_complete
        self._trial.finish(is_complete)
        if is_cut or self._trial_has_prose():
            self._release_draft()
            return
        state.mode, state.in_reasoning, state.draft, state.padding = "content", False, None, ""
        self.feed("".join(draft.text))

    def _begin_call(self, marker: Marker, match: re.Match[str]) -> None:
        state = self.state
        body = marker.rule.body
        state.unnamed = Unnamed(marker.is_weak, [match[0]])
        if body == "call":
            state.mode, state.body = "body", Envelope()
        elif not self._announce(state.unnamed, *self._name_and_id(marker.rule, match)):
            self._abandon(state.unnamed)
        elif body == "pairs":
            state.mode, state.padding = "pairs", " "
        elif body == "arguments":
            state.mode, state.body, state.padding = "body", JsonValue(), " "
        elif body == "elements":
            state.mode, state.body = "body", Elements()
            self._write("{")
        else:
            state.mode, state.body = "body", Loose(self.machine.quote, "{", wants_key=True)
            self._write("{")

    def _name_and_id(self, rule: Rule, match: re.Match[str]) -> tuple[str, str | None]:
        name = match["name"]
        meant = ungarbled(name, rule.namespace, self._tools) if rule.namespace else None
        return meant or (name, match.groupdict().get("id"))

    def _announce(self, unnamed: Unnamed, name: str, given_id: str | None = None) -> bool:
        if unnamed.is_weak and name not in self._tools:
            return False
        state, own_id = self.state, given_id or os.urandom(5).hex()[:9]
        call_id = self._format.call_id.replace("{id}", own_id).replace("{name}", name)
        self.pieces += [("id", call_id), ("name", name)]
        state.name, state.unnamed, state.has_arguments = name, None, False
        state.has_reasoned = state.has_reasoned or state.in_reasoning
        state.in_reasoning, state.borrowed = False, 0
        if self._tools.lists_its_keys(name):
            state.wrapper = Wrapper()
        self._write("".join(unnamed.arguments))
        return True

    def _abandon(self, unnamed: Unnamed) -> None:
        state = self.state
        state.mode = "reasoning" if state.in_reasoning else "content"
        state.unnamed = state.body = None
        self._emit("".join(unnamed.text))

    def _read(self, body: ArgumentsReader, text: str) -> str:
        state = self.state
        if isinstance(body, Envelope):
            arguments, rest = body.read(text, self._format)
            if unnamed := state.unnamed:
                unnamed.arguments.append(arguments)
                if not (body.name and self._announce(unnamed, body.name)):
                    return self._wait_for_name(unnamed, text, rest, bool(body.name))
                arguments = ""
        elif isinstance(body, Loose):
            arguments, rest = body.read(text, partial(self._tools.types_of, state.name))
        elif isinstance(body, Elements):
            assert self.machine.tags
            types_at = partial(self._tools.types_at, state.name)
            arguments, rest = body.read(text, self.machine.tags, types_at)
        else:
            arguments, rest = body.read(text)
        self._write(arguments)
        if rest is None:
            return ""
        state.mode, state.body = "broken", None
        if body.closed:
            self._end_call()
            state.mode, state.padding = "between", " "
        return rest

    def _wait_for_name(self, unnamed: Unnamed, text: str, rest: str | None, refused: bool) -> str:
        if rest is None and not refused:
            unnamed.text.append(text)
            return ""
        # It was no call. The newest text is read again, since it may hold the next marker.
        self._abandon(unnamed)
        return text

    def _begin_value(self, key: str, body: str) -> None:
        state = self.state
        types = _TYPES.get(body) or self._tools.types_of(state.name, key)
        state.mode, state.value = "new_value", Value(types)
        if key in self._tools.keys_of(state.name) and key not in state.keys:
            state.keys.append(key)
        lead = ", " if state.has_arguments else "{"
        self._write(f"{lead}{encode_basestring(key)}: {state.value.open()}")

    def _close_value(self) -> None:
        state = self.state
        if state.value:
            self._write(state.value.close())
        state.mode = "pairs"
        state.value = None
        state.closers = ""
        state.is_doubtful = False

    def _reopen_value(self) -> None:
        """The closers that were kept are a part of the value."""
        state = self.state
        self._emit(state.closers)
        state.mode = "value"
        state.closers = ""
        state.is_doubtful = True

    def _end_unclosed_value(self) -> None:
        """A doubtful value is left open, so that no client takes it for what was meant."""
        state = self.state
        if state.value and state.is_doubtful:
            self._reopen_value()
            self._write(state.value.flush())
            state.mode = "broken"
            state.value = None
            state.is_doubtful = False
        else:
            self._close_value()

    def _end_call(self) -> None:
        state = self.state
        if self.in_call and not state.has_arguments:
            self._write("{}")
        elif state.mode == "pairs" or (
            isinstance(state.body, Elements) and state.body.is_between_arguments
        ):
            self._write("}")
        if state.wrapper:
            self._send(state.wrapper.unwrap(self._tools.keys_of(state.name)))
        state.name = ""
        state.has_arguments = False
        state.keys.clear()

    def _write(self, arguments: str) -> None:
        if not arguments:
            return
        state = self.state
        state.has_arguments = True
        if state.wrapper is None:
            self.pieces.append(("arguments", arguments))
        elif not state.wrapper.keeps(arguments, self._tools.keys_of(state.name)):
            self._send(state.wrapper.flush())

    def _send(self, kept: str) -> None:
        """Send the arguments that were kept in case they were wrapped, and keep no more."""
        self.state.wrapper = None
        if kept:
            self.pieces.append(("arguments", kept))
