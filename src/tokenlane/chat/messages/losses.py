"""A text that a template would leave out is written elsewhere, or the conversation is refused.

The template first writes a sample of the conversation's shape. If a text is missing from that, the
repairs that bring it back are made to the real messages. The outcome is kept for each shape, so
most renders only look it up. Only a template that cuts long texts is sampled on every render.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from tokenlane.chat.messages.conversation import Conversation
from tokenlane.chat.messages.cuts import Cuts, SizedSample, Write
from tokenlane.chat.messages.middles import Middles, without_middle
from tokenlane.chat.messages.repairs import LOSS_REPAIRS, Repair
from tokenlane.chat.messages.shapes import Place, Sample, Shape, shapes_of, size_of
from tokenlane.chat.templates.probe import Message, Traits
from tokenlane.chat.templates.template import Template
from tokenlane.errors import InvalidInput

# It gives messages with the guard's tags, which make a text longer.
_Tag = Callable[[list[Message]], list[Message]]
# The names and values of the variables that may choose between a template's branches.
_Switches = tuple[tuple[str, object], ...]
_Repairs = tuple[Repair, ...]

_KEPT_SHAPES = 512
_KEPT_MIDDLES = 64
# A shape with more messages, parts and calls than this is not kept.
_LARGEST_KEPT_SHAPE = 256
# No template tells a variable's values apart by more characters than these.
_LONGEST_SWITCH = 64


class _Outcome(NamedTuple):
    repairs: _Repairs
    # What is missing even after them.
    lost: set[Place]


class _TooLarge(Exception):
    """It keeps a shape out of the cache, which holds no call that raised."""


class LossCheck:
    def __init__(self, template: Template, traits: Traits, write: Write, tag: _Tag) -> None:
        self._traits = traits
        self._names = template.names
        self._tag = tag
        self._cuts = Cuts(template, traits, write)
        self._write = write
        self._repairs_for = lru_cache(_KEPT_SHAPES)(self._try_shapes)
        self._middles = lru_cache(_KEPT_MIDDLES)(self._try_middles)

    def repaired(self, messages: list[Message], conversation: Conversation) -> list[Message]:
        """The messages in a form that the template writes whole. Raises if there is none.

        They are the conversation's, or a tagged copy. Only the conversation's own lengths count.
        """
        if "messages" not in self._names:
            return messages  # Such a template is meant to write only its variables.
        has_tools = bool(conversation.tools)
        for_reply = conversation.add_generation_prompt
        variables = conversation.variables
        repairs = None
        if (switches := self._switches(for_reply, variables)) is not None:
            repairs = self._known_repairs(messages, has_tools, switches)
        if repairs is None:
            variables = variables | {"add_generation_prompt": for_reply}
            repairs = self._own_repairs(messages, has_tools, variables, conversation)
        for repair in repairs:
            messages = repair(messages, self._traits)
        return messages

    def _switches(self, for_reply: bool, variables: dict[str, Any]) -> _Switches | None:
        """None if the template reads a list or an object, which no short value can stand for."""
        switches: _Switches = (("add_generation_prompt", for_reply),)
        for name, value in variables.items():
            if name in self._names:
                if isinstance(value, list | tuple | dict):
                    return None
                switches += ((name, value[:_LONGEST_SWITCH] if type(value) is str else value),)
        return switches

    def _known_repairs(
        self, messages: list[Message], has_tools: bool, switches: _Switches
    ) -> _Repairs | None:
        """None if the shape of the conversation's ends does not settle it."""
        ends = without_middle(messages)
        try:
            repairs = self._repairs_for(shapes_of(ends), has_tools, switches)
        except _TooLarge:
            return None
        if repairs is None or len(ends) == len(messages):
            return repairs
        return None if self._middles(repairs, has_tools, switches).may_lose(messages) else repairs

    def _own_repairs(
        self,
        messages: list[Message],
        has_tools: bool,
        variables: dict[str, Any],
        conversation: Conversation,
    ) -> _Repairs:
        """This sample has all the messages, with any other fields that they came with."""
        sample: Sample | SizedSample
        may_cut = self._cuts.may_cut(has_tools, variables)
        if may_cut:
            own = conversation.messages
            sample = SizedSample(own if conversation.trusted else self._tag(own), self._traits)
        else:
            sample = Sample(shapes_of(messages), self._traits)
            pairs = zip(messages, sample.messages, strict=True)
            sample.messages = [real | marked for real, marked in pairs]
        outcome = self._try_repairs(sample, has_tools, variables)
        if outcome is None:
            return ()  # If the template refuses the real messages too, it says why.
        if outcome.lost:
            raise _refusal(messages, outcome.lost, may_cut)
        return outcome.repairs

    def _try_shapes(
        self, shapes: tuple[Shape, ...], has_tools: bool, switches: _Switches
    ) -> _Repairs | None:
        if size_of(shapes) > _LARGEST_KEPT_SHAPE:
            raise _TooLarge
        if self._cuts.may_cut(has_tools, dict(switches)):
            return None  # A shape says nothing of lengths.
        outcome = self._try_repairs(Sample(shapes, self._traits), has_tools, dict(switches))
        return None if outcome is None or outcome.lost else outcome.repairs

    def _try_repairs(
        self, sample: Sample | SizedSample, has_tools: bool, variables: dict[str, Any]
    ) -> _Outcome | None:
        """A repair is kept if it brings something back and loses nothing else."""
        messages = sample.messages
        text = self._write(messages, has_tools, variables)
        if text is None:
            return None
        lost = sample.missing_from(text)
        repairs = []
        for repair in LOSS_REPAIRS:
            if not lost:
                break
            changed = repair(messages, self._traits)
            text = None if changed == messages else self._write(changed, has_tools, variables)
            if text is not None and (still_lost := sample.missing_from(text)) < lost:
                repairs.append(repair)
                messages = changed
                lost = still_lost
        return _Outcome(tuple(repairs), lost)

    def _try_middles(self, repairs: _Repairs, has_tools: bool, switches: _Switches) -> Middles:
        def find_lost(messages: list[Message]) -> set[int]:
            sample = Sample(shapes_of(messages), self._traits)
            messages = sample.messages
            for repair in repairs:
                messages = repair(messages, self._traits)
            text = self._write(messages, has_tools, dict(switches))
            lost = set() if text is None else sample.missing_from(text)
            return {place.message for place in lost}

        return Middles(self._traits, find_lost)


def _refusal(messages: list[Message], lost: set[Place], may_cut: bool) -> InvalidInput:
    index, what = min(lost)
    role = messages[index]["role"]
    others = len({place.message for place in lost}) - 1
    more = f", and {others} more" if others else ""
    verb, fix = (
        ("cuts or leaves out", "Shorten it") if may_cut else ("does not write", "Leave it out")
    )
    return InvalidInput(
        f"messages[{index}] would be lost{more}: this chat template {verb} the {what} of "
        f"this {role:.40} message. {fix}, move it into a message that the template writes, "
        "or use another template.",
        param="messages",
    )
