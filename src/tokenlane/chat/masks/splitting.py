"""A conversation as the fewest examples that train each turn after the prompt that it is served.

The last turn that is still untrained ends an example. Earlier turns join it for as long as it
holds them whole, each straight after its own prompt.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from tokenlane.chat.assemble import Draft, Overflow
from tokenlane.chat.masks.example import Example, FramesFor, Shares, fitted_shares, shares_of
from tokenlane.chat.masks.sampled import reads_back, sampled_ids, text_of
from tokenlane.chat.masks.trace import MessageSpan
from tokenlane.chat.messages.conversation import conversation_of
from tokenlane.chat.messages.repairs import one_call_a_message
from tokenlane.chat.templates.probe import REPLY, Message
from tokenlane.errors import ContextExceeded, InvalidInput
from tokenlane.prompt import Prompt
from tokenlane.reply.ends import reply_end_ids

# Why a turn could not join an example.
_TOO_LONG = "older turns do not fit the limit"
_REASONING_REMOVED = "the template removes old reasoning"
_PROMPT_CHANGED = "the template changes an earlier prompt"
_TURN_CHANGED = "the template writes an old turn otherwise than a model does"
# Rendering every turn's prompt would be quadratic. So after this many in one example, a turn is
# believed if two of its kind have been checked.
_ALWAYS_CHECKED = 16
_CHECKS_OF_A_KIND = 2
# Nothing further away than so many messages is a part of a turn's kind.
_NEAR = 8


class Split(NamedTuple):
    examples: list[Example]
    # Why there is more than one.
    causes: set[str]


def split_into_examples(
    draft: Draft, trained: set[int], frames_for: FramesFor, limit: int | None, overflow: Overflow
) -> Split:
    messages, origins = _one_reply_a_message(draft)
    draft = _with_messages(draft, messages, for_reply=False)
    splitter = _Splitter(draft, frames_for, limit, overflow)
    waiting = [index for index, origin in enumerate(origins) if origin in trained]
    examples: list[Example] = []
    causes = set()
    while waiting:
        last = waiting.pop()
        try:
            sequence = splitter.ending_with(last, is_final=not examples)
        except ContextExceeded:
            if examples and overflow == "drop_oldest":
                continue  # This old turn does not fit even alone, and so it is dropped.
            raise
        if sequence is None:
            raise _unwritable(messages[last], origins[last])
        while waiting:
            if cause := sequence.train(waiting[-1]):
                causes.add(cause)
                break
            waiting.pop()
        examples.append(_counted_as_given(sequence.example, origins))
    return Split(examples[::-1], causes if len(examples) > 1 else set())


class _Splitter(NamedTuple):
    draft: Draft
    frames_for: FramesFor
    limit: int | None
    overflow: Overflow

    def ending_with(self, turn: int, is_final: bool) -> "_Sequence | None":
        """The template's own text is preferred, with all the messages if it is the last example."""
        messages = self.draft.conversation.messages
        if is_final and turn < len(messages) - 1:
            with suppress(ContextExceeded):
                if not (sequence := self._as_written(messages)).train(turn):
                    return sequence
        if not (sequence := self._as_written(messages[: turn + 1])).train(turn):
            return sequence
        return self._after_its_prompt(turn) if turn else None

    def _as_written(self, messages: list[Message]) -> "_Sequence":
        draft = _with_messages(self.draft, messages, for_reply=False)
        return _Sequence(draft, *fitted_shares(draft, self.frames_for, self.limit, self.overflow))

    def _after_its_prompt(self, turn: int) -> "_Sequence | None":
        chat_format = self.draft.chat_format
        *history, message = self.draft.conversation.messages[: turn + 1]
        asking = _with_messages(self.draft, history, for_reply=True)
        prompt = asking.fitted(self.limit, self.overflow)
        kept = _messages_of(prompt)

        def write(last: Message) -> list[int] | None:
            whole = self._replace(limit=None)._as_written([*kept, last])
            span = whole.span_of(len(kept))
            return whole.example.ids[span.start - 1 : span.end] if span else None

        reply = sampled_ids(chat_format, prompt, message, write)
        if reply is None:
            return None
        if self.limit:
            prompt = asking.fitted(self.limit, self.overflow, spare=len(reply))
        shares = shares_of(chat_format, prompt, self.frames_for)._replace(missing_stop_id=None)
        sequence = _Sequence(asking, prompt, shares)
        sequence.example.ids.extend(reply)
        sequence.example.mask.extend([1] * len(reply))
        sequence.example.message_indices.extend([turn] * len(reply))
        return sequence


class _Sequence:
    """An example in the making. Its mask begins empty."""

    def __init__(self, draft: Draft, prompt: Prompt, shares: Shares) -> None:
        self._draft = draft
        self._prompt = prompt
        self._messages = draft.conversation.messages
        self._incomplete = shares.incomplete
        self._spans: dict[int, list[MessageSpan]] = {}
        for span in shares.turns:
            self._spans.setdefault(span.message, []).append(span)
        ids, indices = list(prompt.ids), shares.message_indices
        if shares.missing_stop_id is not None:
            ids.append(shares.missing_stop_id)
            indices.append(shares.last_message)
            for span in self._spans.get(shares.last_message, [])[-1:]:
                span.end = len(ids)
        self.example = Example(ids, [0] * len(ids), indices, prompt.media, prompt.dropped)
        chat_format = draft.chat_format
        self._end_ids = reply_end_ids(chat_format.core, chat_format.reply_format)
        after_last_reply = chat_format.traits.finished.partition(REPLY)[2]
        ends = map(chat_format.core.spelling, self._end_ids)
        # gpt-oss ends only a last turn with the token at which its model stops.
        self._needs_stop = any(end in after_last_reply for end in ends)
        self._questions = [at for at, m in enumerate(self._messages) if m["role"] == "user"][-2:]
        self._checks = 0
        self._checked: Counter[object] = Counter()

    def span_of(self, turn: int) -> MessageSpan | None:
        """None unless the template has written all of the message, as one reply."""
        spans = self._spans.get(turn, [])
        if turn in self._incomplete or len(spans) != 1:
            return None
        message = self._messages[turn]
        has_both = "tool_calls" in message and text_of(message)
        return None if has_both and self._draft.chat_format.traits.text_after_results else spans[0]

    def train(self, turn: int) -> str | None:
        """Mask the turn in, or else give the reason why it needs another example."""
        ids, mask = self.example.ids, self.example.mask
        if turn in self._prompt.dropped:
            return _TOO_LONG
        if turn in self._incomplete:
            return _REASONING_REMOVED
        span = self.span_of(turn)
        if span is None or (self._needs_stop and ids[span.end - 1] not in self._end_ids):
            return _TURN_CHANGED
        start = span.start
        kind = self._kind_of(turn, start)
        is_believed = self._checks >= _ALWAYS_CHECKED and self._checked[kind] >= _CHECKS_OF_A_KIND
        if not is_believed and (served := self._served_before(turn)):
            start = len(served.ids)
            if start >= span.end or ids[:start] != served.ids:
                return _PROMPT_CHANGED
            core = self._draft.chat_format.core
            if not reads_back(core, served, ids[start : span.end], self._messages[turn]):
                return _TURN_CHANGED
            self._checks += 1
            self._checked[kind] += start == span.start
        mask[start : span.end] = [1] * (span.end - start)
        for item in self._prompt.media:  # No model samples an image's ids.
            mask[item.offset : item.offset + item.length] = [0] * item.length
        return None

    def _served_before(self, turn: int) -> Prompt | None:
        """None where no server would be asked for the turn, as for a greeting that opens a chat."""
        dropped = self._prompt.dropped
        count = turn - len(dropped) if dropped and turn > dropped[0] else turn
        if count == 0:
            return None
        history = _messages_of(self._prompt)[:count]
        try:
            return _with_messages(self._draft, history, for_reply=True).fitted(None, "error")
        except InvalidInput:
            return None

    def _kind_of(self, turn: int, start: int) -> object:
        """All that templates are known to look at when they write a turn and its prompt."""
        near = range(max(turn - _NEAR, 0), turn)
        texts = "".join(text_of(self._messages[index]) for index in (*near[-1:], turn))
        return (
            tuple(self.example.ids[max(start - 3, 0) : start]),
            tuple(self._messages[index]["role"] for index in near[-2:]),
            ("tool_calls" in self._messages[turn], bool(self._messages[turn].get("reasoning"))),
            sum(question > turn for question in self._questions),
            tuple(index in self._incomplete for index in near),
            tuple(sought in texts for sought in self._draft.chat_format.sought),
        )


def _with_messages(draft: Draft, messages: list[Message], for_reply: bool) -> Draft:
    changes = {"messages": messages, "add_generation_prompt": for_reply}
    return structs.replace(draft, conversation=structs.replace(draft.conversation, **changes))


def _messages_of(prompt: Prompt) -> list[Message]:
    conversation = conversation_of(prompt)
    assert conversation
    return conversation.messages


def _one_reply_a_message(draft: Draft) -> tuple[list[Message], list[int]]:
    """Where a model makes one call at a time, each is a turn. It also gives the first indices."""
    messages = draft.conversation.messages
    traits = draft.chat_format.traits
    if traits.parallel_calls or not traits.tool_calls:
        return messages, list(range(len(messages)))
    origins = {id(message): index for index, message in enumerate(messages)}
    for index, message in enumerate(messages):
        origins |= {id(call): index for call in message.get("tool_calls", ())}
    messages = one_call_a_message(messages)
    return messages, [origins[id(each.get("tool_calls", [each])[0])] for each in messages]


def _counted_as_given(example: Example, origins: list[int]) -> Example:
    if origins == list(range(len(origins))):
        return example
    indices = [index if index < 0 else origins[index] for index in example.message_indices]
    dropped = sorted({origins[index] for index in example.dropped})
    return replace(example, message_indices=indices, dropped=tuple(dropped))


def _unwritable(message: Message, index: int) -> InvalidInput:
    if message.get("reasoning"):
        return InvalidInput(
            f"messages[{index}] has reasoning, and neither this chat template nor its reply format "
            'can write that. Remove it, or set reply_format (--reply-format), as to "think".',
            param="messages",
        )
    return InvalidInput(
        f"messages[{index}] cannot be trained on: this chat template does not write it as one "
        "reply. Split it, or give it the weight 0.",
        param="messages",
    )
