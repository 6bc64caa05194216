"""`Renderer.extend`: the prompt that follows another one, its sampled ids and some new messages."""

from itertools import takewhile

from msgspec.structs import replace

from tokenlane.chat.bridge import (
    CHANGES_EARLIER_TURNS,
    ReplyShape,
    Words,
    bridge_of,
    encode_bridge,
    end_tokens,
    reasoning_markers,
    rewrite_of,
    sample_conversation,
    with_instructions_in_place,
)
from tokenlane.chat.chat_format import ChatFormat
from tokenlane.chat.messages.conversation import Conversation, conversation_of
from tokenlane.chat.messages.normalise import normalise
from tokenlane.chat.templates.probe import REASONING_FIELDS, Message
from tokenlane.errors import InvalidInput
from tokenlane.plain import plain_copy
from tokenlane.prompt import (
    Prompt,
    Run,
    count_ids,
    new_prompt,
    runs_of,
    sampled_ranges,
    with_format,
)
from tokenlane.reply import reader


def next_prompt(
    chat_format: ChatFormat,
    prompt: Prompt,
    sampled: list[int],
    new: list[Message],
    keep_history: bool,
) -> Prompt:
    core = chat_format.core
    end = core.spelling(sampled[-1]) if sampled else ""
    end = end if end in end_tokens(chat_format) else ""
    table = core.vocabulary().bytes
    data = b"".join([table[i] for i in sampled[: len(sampled) - bool(end)] if i < len(table)])
    said = data.decode(errors="replace")
    opener, closer = reasoning_markers(chat_format)
    reasoning, closed, _ = said.partition(closer)
    results = list(takewhile(_is_result, new))
    has_reasoning = bool(closed and reasoning.replace(opener, "").strip())
    shape = ReplyShape(end, len(results), has_reasoning, has_closer=bool(closed))

    words = Words.new()
    # This stands for the name of a tool, where that is not known.
    no_name = Words.new().other
    reply: Message = {"role": "assistant", "content": None if results else words.last}
    if results:
        called = called_names(chat_format, prompt, sampled)
        name = min(called) if len(called) == 1 else no_name
        reply["tool_calls"] = words.calls(_calls_of(chat_format, results, name))
    if has_reasoning:
        reply |= dict.fromkeys(REASONING_FIELDS, words.thought)
    earlier = conversation_of(prompt) or sample_conversation(chat_format, [], prompt.tools)
    conversation = _followed_by(chat_format, earlier, reply, new)
    if keep_history:
        conversation = with_instructions_in_place(chat_format, conversation)

    guard = chat_format.guard()
    text = chat_format.write(conversation, guard)
    bridge = bridge_of(chat_format, conversation, words, text, shape)
    _check_bridge(bridge, no_name)
    assert bridge is not None
    if not keep_history:
        before = chat_format.write(earlier, guard)
        if not text.startswith(before):
            raise _rewrites(CHANGES_EARLIER_TURNS)
        if how := rewrite_of(chat_format, words, text, len(before), shape):
            raise _rewrites(how)

    start = count_ids(prompt)
    encoded = encode_bridge(
        chat_format,
        conversation,
        guard,
        bridge,
        reply=shape,
        first_new=len(conversation.messages) - len(new),
        offset=start + len(sampled),
    )
    return new_prompt(
        [*runs_of(prompt), Run.of([*sampled, *encoded.ids])],
        like=prompt,
        _texts=[prompt.text, said, end, encoded.text],
        media=(*prompt.media, *encoded.media),
        _conversation=conversation,
        _sampled=(*sampled_ranges(prompt), (start, start + len(sampled))),
    )


def _calls_of(
    chat_format: ChatFormat, results: list[Message], usual_name: str
) -> list[tuple[str | None, str]]:
    """The id and the tool's name of each result's call. Some templates repeat those in it."""
    traits = chat_format.traits
    if len(results) > 1 and not traits.parallel_calls:
        raise _rewrites("writes each result straight after its own call")
    needs_ids = traits.call_ids and not traits.long_call_ids
    calls = []
    for result in results:
        call_id = result.get("tool_call_id")
        if needs_ids and not call_id:
            # An id that is made up would differ from the one that the model has sampled.
            raise InvalidInput(
                "This chat template writes a call's id in its result. Give each tool message a "
                '"tool_call_id".',
                param="new_messages",
            )
        name_in_id = chat_format.named_ids and chat_format.named_ids.name_in(call_id)
        calls.append((call_id, str(name_in_id or result.get("name") or usual_name)))
    return calls


def _followed_by(
    chat_format: ChatFormat, earlier: Conversation, reply: Message, new: list[Message]
) -> Conversation:
    history = earlier.messages
    if earlier.continue_final_message:
        *history, begun = history
        if type(begun["content"]) is str:
            reply = reply | {"content": begun["content"] + (reply["content"] or "")}
    # Alone first, so that an error counts the messages as the caller does.
    normalise(plain_copy(new, "new_messages"), chat_format.traits, "new_messages")
    return replace(
        earlier,
        messages=[*history, *normalise([reply, *new], chat_format.traits)],
        add_generation_prompt=True,
        continue_final_message=False,
    )


def _check_bridge(bridge: str | None, no_name: str) -> None:
    if bridge is None:
        raise InvalidInput(
            "This chat template does not write the reply out, so nothing can follow it. "
            "Render the whole conversation instead.",
            param="new_messages",
        )
    if no_name in bridge:
        raise InvalidInput(
            "This chat template writes a tool's name in its result, and the sampled ids do not "
            'tell it. Give each tool message a "name".',
            param="new_messages",
        )


def called_names(chat_format: ChatFormat, prompt: Prompt, sampled: list[int]) -> set[str]:
    """The tools that a reply calls, if its format is known."""
    reply_format = prompt.reply_format or chat_format.reply_format
    if not (reply_format and reply_format.calls):
        return set()
    prompt = with_format(prompt, reply_format)
    return reader.called_names(chat_format.core, prompt, sampled)


def _is_result(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") == "tool"


def _rewrites(how: str) -> InvalidInput:
    return InvalidInput(
        f"This chat template rewrites history: it {how}. So the next prompt is not a continuation "
        "of this one. Render the whole conversation, or pass keep_history=True to keep the "
        "sampled ids all the same.",
        param="prompt",
    )
