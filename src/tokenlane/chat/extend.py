"""What a template writes between a sampled reply and the next one.

The conversation is rendered twice: as it was, and with a placeholder for the reply followed by the
new messages. If the second text goes on from the first, what follows the placeholder is the bridge.
"""

import dataclasses
import json
import re
import secrets
from collections.abc import Callable
from functools import cache
from itertools import takewhile

from msgspec.structs import replace

from tokenlane import forks
from tokenlane.chat.assemble import encode_text
from tokenlane.chat.chat_format import ChatFormat
from tokenlane.chat.encoding.guard import Guard
from tokenlane.chat.messages.conversation import Conversation, conversation_of
from tokenlane.chat.messages.normalise import normalise, tools_for_template
from tokenlane.chat.templates.probe import REASONING_FIELDS, Message
from tokenlane.errors import InvalidInput
from tokenlane.plain import plain_copy
from tokenlane.prompt import (
    Prompt,
    Run,
    count_ids,
    join_ids,
    new_prompt,
    runs_of,
    sampled_ranges,
    with_format,
)
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.literals import any_of


def next_prompt(
    chat_format: ChatFormat,
    prompt: Prompt,
    sampled: list[int],
    new: list[Message],
    keep_history: bool,
) -> Prompt:
    core = chat_format.core
    guard = chat_format.guard()
    end = core.spelling(sampled[-1]) if sampled else ""
    end = end if end in end_tokens(chat_format) else ""
    table = core.vocabulary().bytes
    data = b"".join([table[i] for i in sampled[: len(sampled) - bool(end)] if i < len(table)])
    said = data.decode(errors="replace")

    earlier = conversation_of(prompt) or _made_up_conversation(chat_format, prompt)
    bridge = Bridge(chat_format, earlier, said, end, called_names(chat_format, prompt, sampled))
    conversation = bridge.conversation(new)
    tagged = bridge.write(conversation, guard, keep_history)
    # Pipelines treat the start of a text apart, so a token goes first, and is then taken off.
    lead = end or _lead(chat_format)
    texts, runs, media = encode_text(
        chat_format, conversation, guard, [lead + tagged], conversation.messages[-len(new) :]
    )
    skipped = 1 if lead else 0
    shift = count_ids(prompt) + len(sampled) - skipped
    moved = [dataclasses.replace(item, offset=item.offset + shift) for item in media]
    return new_prompt(
        [*runs_of(prompt), Run.of([*sampled, *join_ids(runs)[skipped:]])],
        like=prompt,
        _texts=[prompt.text, said, end, "".join(texts)[len(lead) :]],
        media=(
            *prompt.media,
            *moved,
        ),
        _conversation=conversation,
        _sampled=(*sampled_ranges(prompt), (count_ids(prompt), count_ids(prompt) + len(sampled))),
    )


class Bridge:
    """What stands between a reply and the next one."""

    def __init__(
        self, chat_format: ChatFormat, earlier: Conversation, said: str, end: str, called: set[str]
    ) -> None:
        """`said` is the reply's text, without `end`, the token that ended it (if one did).

        `called` has the names of the tools that the reply calls.
        """
        self._chat_format = chat_format
        self._earlier = earlier
        self._said = said
        self._end = end
        self._called = called
        # These stand for the reply's content, its reasoning, and a name that is not known.
        self._words = _unique_word()
        self._thoughts = _unique_word()
        self._no_name = _unique_word()
        reply_format = chat_format.reply_format
        markers = reply_format and reply_format.reasoning_markers
        opener, self._closer = markers or ("<think>", "</think>")
        reasoning, closed, _ = said.partition(self._closer)
        self._reasoned = bool(closed and reasoning.replace(opener, "").strip())

    def conversation(self, new_messages: list[Message]) -> Conversation:
        """The whole conversation, with the placeholder."""
        earlier = self._earlier
        traits = self._chat_format.traits
        results = list(takewhile(_is_result, new_messages))
        reply: Message = {"role": "assistant", "content": None if results else self._words}
        if len(results) > 1 and not traits.parallel_calls:
            raise _rewrites("writes each result straight after its own call")
        needs_ids = traits.call_ids and not traits.long_call_ids
        if needs_ids and not all(result.get("tool_call_id") for result in results):
            # An id that is made up would differ from the one that the model has sampled.
            raise InvalidInput(
                "This chat template writes a call's id in its result. Give each tool message a "
                '"tool_call_id".',
                param="new_messages",
            )
        if results:
            reply["tool_calls"] = self._calls(results)
        if self._reasoned:
            reply |= dict.fromkeys(REASONING_FIELDS, self._thoughts)
        history = earlier.messages
        if earlier.continue_final_message:
            *history, begun = history
            if type(begun["content"]) is str:
                reply["content"] = begun["content"] + (reply["content"] or "")
        # Alone first, so that an error counts the messages as the caller does.
        normalise(plain_copy(new_messages, "new_messages"), traits, "new_messages")
        return replace(
            earlier,
            messages=[*history, *normalise([reply, *new_messages], traits)],
            add_generation_prompt=True,
            continue_final_message=False,
        )

    def write(self, conversation: Conversation, guard: Guard, keep_history: bool) -> str:
        """The tagged text that follows the reply and its end token."""
        after = self._chat_format.write(conversation, guard)
        head, found, bridge = after.rpartition(self._words)
        if not found:
            raise InvalidInput(
                "This chat template does not write the reply out, so nothing can follow it. "
                "Render the whole conversation instead.",
                param="new_messages",
            )
        ends = re.compile(any_of(end_tokens(self._chat_format)))
        if conversation.messages[len(self._earlier.messages) - self._is_prefill].get("tool_calls"):
            if not (end := ends.search(bridge)):
                raise _rewrites("ends a tool call with no end-of-turn token")
            bridge = bridge[end.start() :]
        if self._no_name in bridge:
            raise InvalidInput(
                "This chat template writes a tool's name in its result, and the sampled ids do not "
                'tell it. Give each tool message a "name".',
                param="new_messages",
            )
        found_end = ends.match(bridge.lstrip())
        written_end = found_end[0] if found_end else ""
        if not keep_history:
            self._check_history(head, guard, written_end)
        closed = self._end == written_end or self._chat_format.control_tokens.closes_replies
        if self._end and written_end and closed:
            return bridge.lstrip().removeprefix(written_end)
        return bridge

    @property
    def _is_prefill(self) -> bool:
        return self._earlier.continue_final_message

    def _check_history(self, head: str, guard: Guard, written_end: str) -> None:
        before = self._chat_format.write(self._earlier, guard)
        if not head.startswith(before):
            raise _rewrites("changes earlier turns once more follow")
        turn = head[len(before) :]
        if (
            self._closer in self._said
            and (self._thoughts if self._reasoned else self._closer) not in turn
        ):
            raise _rewrites("removes the reply's reasoning")
        if self._end and self._chat_format.control_tokens.closing and written_end != self._end:
            raise _rewrites(f"does not end this reply with {self._end}")

    def _calls(self, results: list[Message]) -> list[Message]:
        arguments = json.dumps({"key": self._words})
        return [
            {
                "id": result.get("tool_call_id"),
                "function": {"name": self._name_for(result), "arguments": arguments},
            }
            for result in results
        ]

    def _name_for(self, result: Message) -> str:
        """Some templates repeat a call's name in its result. It is known if there is only one."""
        named_ids = self._chat_format.named_ids
        in_id = named_ids and named_ids.name_in(result.get("tool_call_id"))
        if name := in_id or result.get("name"):
            return str(name)
        return min(self._called) if len(self._called) == 1 else self._no_name


def called_names(chat_format: ChatFormat, prompt: Prompt, sampled: list[int]) -> set[str]:
    """The tools that a reply calls, if its format is known."""
    reply_format = prompt.reply_format or chat_format.reply_format
    if not (reply_format and reply_format.calls):
        return set()
    prompt = with_format(prompt, reply_format)
    return _call_reader()(chat_format.core, prompt, sampled)


@cache
@forks.held_off()
def _call_reader() -> Callable[[Core, Prompt, list[int]], set[str]]:
    """The reply parser takes long to import, and a program that only renders never needs it."""
    from tokenlane.reply.reader import called_names

    return called_names


def end_tokens(chat_format: ChatFormat) -> set[str]:
    """Every token that can close an assistant's turn."""
    core, reply_format = chat_format.core, chat_format.reply_format
    ends = {*map(core.spelling, core.end_ids), *(reply_format.ends if reply_format else ())}
    return (ends | chat_format.control_tokens.closing) & core.added_ids.keys()


def _lead(chat_format: ChatFormat) -> str:
    """Any special token that leaves the text after it alone."""
    plain = (t.content for t in chat_format.core.added.values() if t.special and not t.rstrip)
    return next(plain, "")


def _made_up_conversation(chat_format: ChatFormat, prompt: Prompt) -> Conversation:
    """For a prompt that was made from ids, whose conversation is not known."""
    return Conversation(
        messages=normalise([{"role": "user", "content": "?"}], chat_format.traits),
        tools=tools_for_template(prompt.tools, chat_format.traits),
        variables={},
        add_generation_prompt=True,
        continue_final_message=False,
        chat_template=None,
        trusted=False,
        salt=None,
    )


def _unique_word() -> str:
    return f"q{secrets.randbits(90)}q"


def _is_result(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") == "tool"


def _rewrites(how: str) -> InvalidInput:
    return InvalidInput(
        f"This chat template rewrites history: it {how}. So the next prompt is not a continuation "
        "of this one. Render the whole conversation, or pass keep_history=True to keep the "
        "sampled ids all the same.",
        param="prompt",
    )
