"""The stages of a render, in order: template, images, ids."""

from dataclasses import replace
from functools import partial

from msgspec import structs

from tokenlane.chat.chat_format import ChatFormat
from tokenlane.chat.encoding.guard import Guard
from tokenlane.chat.extend import Bridge, called_names, end_tokens
from tokenlane.chat.media.slots import Slots, find_images
from tokenlane.chat.messages.conversation import Conversation, conversation_of
from tokenlane.chat.messages.normalise import normalise
from tokenlane.chat.messages.tool_forms import tools_for_template
from tokenlane.chat.overflow import TooLong, drop_oldest
from tokenlane.chat.templates.probe import Message
from tokenlane.errors import TooMuchHistory
from tokenlane.prompt import (
    Media,
    Prompt,
    Run,
    count_ids,
    join_ids,
    new_prompt,
    runs_of,
    sampled_ranges,
)


def assemble(
    chat_format: ChatFormat,
    conversation: Conversation,
    limit: int | None,
    tools: list[Message] | None,
    dropped: tuple[int, ...] = (),
) -> Prompt:
    """Raises `TooLong` if the prompt has more ids than `limit`."""
    guard = chat_format.guard()
    parts = chat_format.write_parts(conversation, guard)
    if limit is not None and (length := sum(map(len, parts))) > limit:
        if guard.tag:
            length = len(guard.untag("".join(parts))[0])
        if (least := chat_format.core.fewest_ids(length, limit)) > limit:
            raise TooLong(least, f"{length} characters, so at least {least} tokens,")
    # Images are placed in the order in which the template wrote them.
    shown = chat_format.arranged(conversation) if chat_format.traits.images else []
    texts, runs, media = _encode(chat_format, conversation, guard, parts, shown, limit)
    prompt = new_prompt(
        runs,
        _texts=texts,
        media=media,
        _tools=tools,
        reply_format=chat_format.reply_format,
        dropped=dropped,
        _conversation=conversation,
    )
    if limit is not None and (count := count_ids(prompt)) > limit:
        raise TooLong(count, f"{count} tokens")
    return prompt


def assemble_fitting(
    chat_format: ChatFormat,
    conversation: Conversation,
    limit: int | None,
    tools: list[Message] | None,
    overflow: str,
    spare: int = 0,
) -> Prompt:
    """As `assemble`, dropping turns if `overflow` allows. `spare` more ids must fit the limit."""
    room = limit and limit - spare
    try:
        try:
            return assemble(chat_format, conversation, room, tools)
        except (TooLong, TooMuchHistory):
            if overflow == "error":
                raise
            without = partial(_assemble_without, chat_format, conversation, room, tools)
            return drop_oldest(conversation.messages, without)
    except TooLong as error:
        if spare:
            error = TooLong(error.count + spare, f"{error.count + spare} tokens")
        raise error.explain(limit or 0, overflow != "error") from None


def _assemble_without(
    chat_format: ChatFormat,
    conversation: Conversation,
    limit: int | None,
    tools: list[Message] | None,
    dropped: range,
) -> Prompt:
    kept = conversation.messages[: dropped.start] + conversation.messages[dropped.stop :]
    return assemble(
        chat_format, structs.replace(conversation, messages=kept), limit, tools, tuple(dropped)
    )


def assemble_next(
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

    earlier = conversation_of(prompt) or _stand_in(chat_format, prompt)
    bridge = Bridge(chat_format, earlier, said, end, called_names(chat_format, prompt, sampled))
    conversation = bridge.conversation(new)
    tagged = bridge.write(conversation, guard, keep_history)
    # Pipelines treat the start of a text apart, so a token goes first, and is then taken off.
    lead = end or _lead(chat_format)
    texts, runs, media = _encode(
        chat_format, conversation, guard, [lead + tagged], conversation.messages[-len(new) :]
    )
    skipped = 1 if lead else 0
    shift = count_ids(prompt) + len(sampled) - skipped
    return new_prompt(
        [*runs_of(prompt), Run.of([*sampled, *join_ids(runs)[skipped:]])],
        like=prompt,
        _texts=[prompt.text, said, end, "".join(texts)[len(lead) :]],
        media=(*prompt.media, *(replace(item, offset=item.offset + shift) for item in media)),
        _conversation=conversation,
        _sampled=(*sampled_ranges(prompt), (count_ids(prompt), count_ids(prompt) + len(sampled))),
    )


def _encode(
    chat_format: ChatFormat,
    conversation: Conversation,
    guard: Guard,
    parts: list[str],
    messages: list[Message],
    limit: int | None = None,
) -> tuple[list[str], list[Run], tuple[Media, ...]]:
    """The text in parts and without the guard's tags, its ids, and its images."""
    slots = None
    if chat_format.traits.images and (images := find_images(messages)):
        slots = Slots(chat_format.core, images, limit)
        parts = [slots.expand("".join(parts))]
    runs = chat_format.encode(parts, conversation, guard)
    texts = [guard.untag("".join(parts))[0]] if guard.tag else parts
    if slots is None:
        return texts, runs, ()
    # Each token of an image is a run of its own. So many are slow to join, so that is done once.
    ids = join_ids(runs)
    return texts, [Run.of(ids)], slots.locate(ids)


def _lead(chat_format: ChatFormat) -> str:
    """Any special token that leaves the text after it alone."""
    plain = (t.content for t in chat_format.core.added.values() if t.special and not t.rstrip)
    return next(plain, "")


def _stand_in(chat_format: ChatFormat, prompt: Prompt) -> Conversation:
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
