"""Whether a prompt goes on from an earlier one and its reply, and what stands between them.

The template writes the conversation with a placeholder for the reply. If that text begins with the
earlier prompt's and keeps the reply whole, the prompt goes on from it. What follows the placeholder
is then the bridge, which leads from the reply's sampled ids to the next reply.
"""

import dataclasses
import json
import re
import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from tokenlane.chat.assemble import encode_text
from tokenlane.chat.chat_format import ChatFormat
from tokenlane.chat.encoding.guard import Guard
from tokenlane.chat.media.slots import find_images
from tokenlane.chat.messages.conversation import Conversation
from tokenlane.chat.messages.normalise import (
    INSTRUCTING_ROLES,
    count_instructions,
    normalise,
    tools_for_template,
)
from tokenlane.chat.templates.probe import NEXT, REPLY, SIMPLE_TOOL, USER, Message
from tokenlane.errors import InvalidInput
from tokenlane.prompt import Media, join_ids
from tokenlane.tokenizer.literals import any_of

CHANGES_EARLIER_TURNS = "changes earlier turns once more follow"


class Words(NamedTuple):
    """What placeholders say. No caller can guess these."""

    # The last word of a reply: its content, or the argument of its last call.
    last: str
    # Its reasoning, and anything else that it says.
    thought: str
    other: str

    @classmethod
    def new(cls) -> "Words":
        return cls(*(f"q{secrets.token_hex(8)}q" for _ in cls._fields))

    def calls(self, ids_and_names: Sequence[tuple[str | None, str]]) -> list[Message]:
        calls = []
        for number, (call_id, name) in enumerate(ids_and_names, 1):
            word = self.last if number == len(ids_and_names) else self.other
            function = {"name": name, "arguments": json.dumps({"key": word})}
            calls.append({"id": call_id, "function": function})
        return calls


class ReplyShape(Struct, frozen=True, gc=False):
    """All that matters of a sampled reply to the text around it."""

    # The token that ended it, or else "".
    end: str
    call_count: int
    has_reasoning: bool
    # Whether it wrote the marker that closes reasoning. It may do so after none at all.
    has_closer: bool


class _Habits(NamedTuple):
    """How one template ends replies."""

    end_tokens: frozenset[str]
    # It matches any of those, after any whitespace.
    end: re.Pattern[str]
    # Any special token that leaves the text after it alone.
    lead: str
    # Whether one of the end tokens stands between a call and its result.
    ends_calls: bool
    # Whether it writes a later system message before the earlier replies.
    moves_instructions: bool


_HABITS: WeakKeyDictionary[ChatFormat, _Habits] = WeakKeyDictionary()


def end_tokens(chat_format: ChatFormat) -> frozenset[str]:
    """Every token that can close an assistant's turn."""
    return _habits(chat_format).end_tokens


def reasoning_markers(chat_format: ChatFormat) -> tuple[str, str]:
    reply_format = chat_format.reply_format
    return (reply_format and reply_format.reasoning_markers) or ("<think>", "</think>")


def rewrite_of(
    chat_format: ChatFormat, words: Words, text: str, start: int, reply: ReplyShape
) -> str | None:
    """How the template has rewritten a reply, whose placeholder is the first one after `start`.

    That is where the reply's own prompt ends. The caller checks that the text begins with it.
    """
    if reply.call_count > 1 and not chat_format.traits.parallel_calls:
        return "writes each result straight after its own call"
    end = text.find(words.last, start)
    if end < 0:
        return "does not write the reply out"
    if reply.has_reasoning or reply.has_closer:
        kept = words.thought if reply.has_reasoning else reasoning_markers(chat_format)[1]
        if text.find(kept, start, end) < 0:
            return "removes the reply's reasoning"
    if reply.end and chat_format.control_tokens.closing:
        written = _written_end(chat_format, text, end + len(words.last), reply)
        if written is None or written[1] != reply.end:
            return f"does not end this reply with {reply.end}"
    return None


def bridge_of(
    chat_format: ChatFormat, conversation: Conversation, words: Words, text: str, reply: ReplyShape
) -> str | None:
    """What follows the last placeholder of a conversation's text, and its reply's end token.

    It is None if the template does not write the placeholder.
    """
    start = text.rfind(words.last)
    if start < 0:
        return None
    start += len(words.last)
    written = _written_end(chat_format, text, start, reply)
    if written is None:
        if reply.call_count:
            start += _rest_of_call(chat_format, conversation, words, text[start:])
        return text[start:]
    is_closed = reply.end == written[1] or chat_format.control_tokens.closes_replies
    if reply.end and is_closed:
        return text[written.end() :]
    return text[written.start(1) if reply.call_count else start :]


def with_instructions_in_place(chat_format: ChatFormat, conversation: Conversation) -> Conversation:
    """For kept history, in which a system message that the template moves up would be lost."""
    if not _habits(chat_format).moves_instructions:
        return conversation
    opening = count_instructions(conversation.messages)
    messages = conversation.messages[:opening]
    for message in conversation.messages[opening:]:
        is_instruction = message["role"] in INSTRUCTING_ROLES
        messages.append(message | {"role": "user"} if is_instruction else message)
    return replace(conversation, messages=messages)


class EncodedBridge(NamedTuple):
    ids: list[int]
    text: str
    media: list[Media]


def encode_bridge(
    chat_format: ChatFormat,
    conversation: Conversation,
    guard: Guard,
    bridge: str,
    *,
    reply: ReplyShape,
    first_new: int,
    offset: int,
) -> EncodedBridge:
    """The bridge has the messages from the index `first_new` on, and follows `offset` ids."""
    shown = conversation.messages[first_new:]
    if chat_format.traits.images and (count := len(find_images(shown))):
        shown = _with_last_images(chat_format.arranged(conversation), count)
    # Pipelines treat the start of a text apart, so a token goes first, and is then taken off.
    lead = reply.end or _habits(chat_format).lead
    texts, runs, media = encode_text(chat_format, conversation, guard, [lead + bridge], shown)
    skipped = 1 if lead else 0
    moved = [dataclasses.replace(item, offset=item.offset + offset - skipped) for item in media]
    return EncodedBridge(join_ids(runs)[skipped:], "".join(texts)[len(lead) :], moved)


def sample_conversation(
    chat_format: ChatFormat, messages: Iterable[Message], tools: list[Message] | None
) -> Conversation:
    """A user's message, and then these."""
    return Conversation(
        messages=normalise([{"role": "user", "content": USER}, *messages], chat_format.traits),
        tools=tools_for_template(tools, chat_format.traits),
        variables={},
        add_generation_prompt=True,
        continue_final_message=False,
        chat_template=None,
        trusted=False,
        salt=None,
    )


def _written_end(
    chat_format: ChatFormat, text: str, start: int, reply: ReplyShape
) -> re.Match[str] | None:
    """The token with which the template ends a reply whose last word ends at `start`."""
    habits = _habits(chat_format)
    if not reply.call_count:
        return habits.end.match(text, start)
    return habits.end.search(text, start) if habits.ends_calls else None


def _rest_of_call(
    chat_format: ChatFormat, conversation: Conversation, words: Words, after: str
) -> int:
    """How much of the text `after` a call's last word belongs to the call, if no token ends it."""
    messages = conversation.messages
    callers = (at for at in reversed(range(len(messages))) if "tool_calls" in messages[at])
    caller = next(at for at in callers if words.last in str(messages[at]["tool_calls"]))
    question = normalise([{"role": "user", "content": USER}], chat_format.traits)
    ending = replace(
        conversation,
        messages=[*question, messages[caller]],
        add_generation_prompt=False,
        continue_final_message=False,
    )
    guard = chat_format.guard()
    rest = guard.untag(chat_format.write(ending, guard))[0].rpartition(words.last)[2]
    rest = rest.removesuffix(chat_format.traits.finished.partition(REPLY)[2])
    while not after.startswith(rest):
        rest = rest[:-1]
    return len(rest)


def _with_last_images(messages: list[Message], count: int) -> list[Message]:
    """The fewest messages at the end that hold so many images."""
    start = len(messages)
    while start and count > 0:
        start -= 1
        count -= len(find_images([messages[start]]))
    return messages[start:]


def _habits(chat_format: ChatFormat) -> _Habits:
    habits = _HABITS.get(chat_format)
    if habits is None:
        habits = _HABITS[chat_format] = _find_habits(chat_format)
    return habits


def _find_habits(chat_format: ChatFormat) -> _Habits:
    core = chat_format.core
    reply_format = chat_format.reply_format
    ends = {*map(core.spelling, core.end_ids), *(reply_format.ends if reply_format else ())}
    ends = (ends | chat_format.control_tokens.closing) & core.added_ids.keys()
    end = re.compile(rf"\s*({any_of(ends)})")
    leads = (token.content for token in core.added.values() if token.special and not token.rstrip)

    calls = Words(REPLY, "", "").calls([("abcDEF123", SIMPLE_TOOL["function"]["name"])])
    result = {"role": "tool", "tool_call_id": "abcDEF123", "content": NEXT}
    exchange = _sample_text(chat_format, [{"role": "assistant", "tool_calls": calls}, result])
    after_call = exchange.rpartition(REPLY)[2].partition(NEXT)[0]
    reply = {"role": "assistant", "content": REPLY}
    later = [reply, {"role": "system", "content": NEXT}, {"role": "user", "content": USER}]
    return _Habits(
        end_tokens=frozenset(ends),
        end=end,
        lead=next(leads, ""),
        ends_calls=not exchange or bool(end.search(after_call)),
        moves_instructions=NEXT in _sample_text(chat_format, later).partition(REPLY)[0],
    )


def _sample_text(chat_format: ChatFormat, messages: list[Message]) -> str:
    """It is empty if the template refuses."""
    tools = [SIMPLE_TOOL] if chat_format.traits.tools else None
    try:
        conversation = sample_conversation(chat_format, messages, tools)
        return chat_format.write(conversation, chat_format.guard())
    except InvalidInput:
        return ""
