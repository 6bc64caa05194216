"""`Example`: a conversation's ids, with those that a model should be trained on."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenlane import stored
from tokenlane.chat.assemble import Draft, Overflow
from tokenlane.chat.chat_format import ChatFormat
from tokenlane.chat.masks.frames import Frames, Setting
from tokenlane.chat.masks.positions import id_spans, moved
from tokenlane.chat.masks.trace import MessageSpan, trace
from tokenlane.chat.masks.turns import lay_out
from tokenlane.chat.messages.conversation import Conversation, conversation_of
from tokenlane.chat.messages.normalise import INSTRUCTING_ROLES, as_parts
from tokenlane.chat.templates.probe import Message
from tokenlane.errors import InvalidInput
from tokenlane.prompt import Media, Prompt, count_ids

# How trainers mark a turn, and the value of each mark that means "train on it".
MARKS = {
    **dict.fromkeys(("weight", "loss", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable", "train_detail", "training_details"), True),
    "masked": False,
}
_TRUTHS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}
FramesFor = Callable[[ChatFormat, Setting], Frames]


@dataclass(frozen=True)
class Example:
    """Get one from a `Renderer`. Its three lists have the same length, and are yours."""

    ids: list[int] = field(repr=False)
    # 1 for each id that the model would have sampled in a turn that is trained on, and else 0.
    mask: list[int] = field(repr=False)
    # The index of each id's message, or -1 for what the template writes around the messages.
    message_indices: list[int] = field(repr=False)
    # As a `Prompt`'s.
    media: tuple[Media, ...] = ()
    dropped: tuple[int, ...] = ()

    __reduce__ = stored.reduce

    def __repr__(self) -> str:
        return f"<Example of {len(self.ids)} ids, {sum(self.mask)} of them masked in>"


class Shares(NamedTuple):
    """A prompt's ids by message. The messages are counted as the caller gave them."""

    message_indices: list[int]
    # The ids of each assistant turn.
    turns: list[MessageSpan]
    missing_stop_id: int | None
    last_message: int
    # The messages of which the template has left out a text, such as old reasoning.
    incomplete: set[int]


def fitted_shares(
    draft: Draft, frames_for: FramesFor, limit: int | None, overflow: Overflow
) -> tuple[Prompt, Shares]:
    """A stop id that has to be added counts toward the limit."""
    prompt = draft.fitted(limit, overflow)
    shares = shares_of(draft.chat_format, prompt, frames_for)
    if shares.missing_stop_id is not None and count_ids(prompt) == limit:
        prompt = draft.fitted(limit, overflow, spare=1)
        shares = shares_of(draft.chat_format, prompt, frames_for)
    return prompt, shares


def shares_of(chat_format: ChatFormat, prompt: Prompt, frames_for: FramesFor) -> Shares:
    """The prompt must have come straight from a render with this chat format."""
    conversation = conversation_of(prompt)
    assert conversation
    frames = _frames_by_message(chat_format, conversation, frames_for)
    traced = trace(chat_format, conversation, frames[0].ends)
    turns, others, missing_stop_id = lay_out(traced, conversation.messages, frames.__getitem__)
    # A turn comes later, so it gets an id that it shares with another message.
    spans = others + turns
    if traced.text != prompt.text:
        spans = moved(spans, traced.text, prompt.text)
    spans = id_spans(chat_format.core, prompt.text, prompt.ids, spans)
    if prompt.media:
        spans = _image_spans(chat_format, conversation, prompt.media) + spans

    dropped = prompt.dropped

    def as_given(index: int) -> int:
        return index + len(dropped) if dropped and index >= dropped[0] else index

    indices = [-1] * len(prompt.ids)
    turns = []
    for span in spans:
        if conversation.messages[span.message]["role"] == "assistant":
            turns.append(span)
        span.message = as_given(span.message)
        indices[span.start : span.end] = [span.message] * (span.end - span.start)
    last = len(conversation.messages) + len(dropped) - 1
    return Shares(indices, turns, missing_stop_id, last, set(map(as_given, traced.incomplete)))


def trained_messages(messages: list[Message], last_turn_only: bool) -> set[int]:
    is_trained = [_is_trained(message, index) for index, message in enumerate(messages)]
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if last_turn_only:
        indices = indices[-1:]
    trained = {index for index in indices if is_trained[index]}
    if not trained:
        which = "the last" if last_turn_only else "every"
        raise _nothing_to_train_on(
            f"{which} assistant message has the weight 0, or a mark to that effect"
            if indices
            else "it has no assistant message"
        )
    return trained


def _is_trained(message: Message, index: int) -> bool:
    if truth_of(message.get("weight", 1)) is None:
        raise InvalidInput(
            f"messages[{index}] has the weight {message['weight']!r:.40}. Give 0 or 1.",
            param="messages",
        )
    if message["role"] != "assistant":
        return False
    # A label may also be a class or a rating, so only a false one is a mark.
    is_trained = truth_of(message.get("label")) is not False
    for mark in MARKS.keys() & message.keys():
        value = truth_of(message[mark])
        if value is None:
            raise InvalidInput(
                f"messages[{index}] has {mark!r} set to {message[mark]!r:.40}. A turn is trained "
                "on whole or not at all, so give true or false.",
                param="messages",
            )
        is_trained &= value == MARKS[mark]
    return is_trained


def check_parts_are_unmarked(content: object) -> None:
    """Some trainers let a mark leave out one part of a turn's content."""
    for part in content if isinstance(content, list) else ():
        for mark in MARKS.keys() & part.keys() if isinstance(part, dict) else ():
            if part[mark] is not None and truth_of(part[mark]) != MARKS[mark]:
                raise InvalidInput(
                    f"A part of a turn has {mark!r} set to {part[mark]!r:.40}. A turn is trained "
                    "on whole or not at all, so mark the message.",
                    param="messages",
                )


def truth_of(value: object) -> bool | None:
    """A table has the word or the digit where JSON has the value. It is None for anything else."""
    return _TRUTHS.get(str(value).strip().lower())


def check_nothing_is_lost(messages: list[Message], shares: Shares, trained: set[int]) -> None:
    """One sequence has only what the template keeps of a whole conversation."""
    for index in sorted(shares.incomplete):
        if index in trained:
            lost = "reasoning"
        elif messages[index]["role"] in INSTRUCTING_ROLES and index not in shares.message_indices:
            lost = "system prompt"
        else:
            continue
        raise InvalidInput(
            f"As one sequence, the conversation would lose the {lost} of messages[{index}]. Call "
            "examples, which splits it where that is needed, or leave out --one-row.",
            param="messages",
        )


def example_of(prompt: Prompt, shares: Shares, trained: set[int]) -> Example:
    ids = list(prompt.ids)
    indices = shares.message_indices
    mask = [0] * len(ids)
    for turn in shares.turns:
        if turn.message in trained:
            mask[turn.start : turn.end] = [1] * (turn.end - turn.start)
    for item in prompt.media:  # No model samples an image's ids.
        mask[item.offset : item.offset + item.length] = [0] * item.length
    if shares.missing_stop_id is not None:
        last = shares.last_message
        ids.append(shares.missing_stop_id)
        mask.append(int(last in trained))
        indices.append(last)
    if 1 not in mask:
        raise _nothing_to_train_on(
            "its assistant messages were dropped to make it fit"
            if trained.issubset(prompt.dropped)
            else "this chat template does not write its assistant messages"
        )
    return Example(ids, mask, indices, prompt.media, prompt.dropped)


def _frames_by_message(
    chat_format: ChatFormat, conversation: Conversation, frames_for: FramesFor
) -> list[Frames]:
    setting = Setting(json.dumps(conversation.variables), bool(conversation.tools), "", "")
    frames = frames_for(chat_format, setting)
    if not chat_format.switches:
        return [frames] * len(conversation.messages)
    by_message = []
    for message in conversation.messages:
        if message["role"] == "user" or message["role"] in INSTRUCTING_ROLES:
            text = "".join(part.get("text", "") for part in as_parts(message["content"]))
            found = "".join(f"{switch} " for switch in chat_format.switches if switch in text)
            name = "user_switches" if message["role"] == "user" else "system_switches"
            if found != getattr(setting, name):
                setting = setting._replace(**{name: found})  # type: ignore[arg-type]
                frames = frames_for(chat_format, setting)
        by_message.append(frames)
    return by_message


def _image_spans(
    chat_format: ChatFormat, conversation: Conversation, media: tuple[Media, ...]
) -> list[MessageSpan]:
    """The media are in the order in which the template got their messages."""

    def images(message: Message) -> list[int]:
        parts = as_parts(message["content"] or "")
        return [id(part) for part in parts if part["type"] == "image"]

    owners = {part: at for at, m in enumerate(conversation.messages) for part in images(m)}
    shown = [part for message in chat_format.arranged(conversation) for part in images(message)]
    return [
        MessageSpan(item.offset, item.offset + item.length, owners[part])
        for item, part in zip(media, shown, strict=True)
    ]


def _nothing_to_train_on(reason: str) -> InvalidInput:
    return InvalidInput(
        f"The conversation has nothing to train on: {reason}. Leave it out.", param="messages"
    )
