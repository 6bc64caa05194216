"""The job that renders a conversation in which recorded replies have come back.

The template writes it with a placeholder for each of those, which gives its outline. A turn keeps
only the length and checksum of its own outline. They tell whether a later one begins with it.
"""

import zlib
from collections.abc import Sequence
from itertools import chain
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tokenlane.chat.bridge import (
    EncodedBridge,
    ReplyShape,
    Words,
    bridge_of,
    encode_bridge,
    end_tokens,
    reasoning_markers,
    rewrite_of,
    with_instructions_in_place,
)
from tokenlane.chat.messages.conversation import JsonMessages, conversation_of, decode
from tokenlane.chat.renderer import Renderer, chat_format_of, draft_of
from tokenlane.chat.templates.probe import REASONING_FIELDS
from tokenlane.errors import InvalidInput
from tokenlane.generation.mending import mended_chats
from tokenlane.generation.prompts import (
    MAX_RUN_CHARS,
    PromptLimits,
    Rendered,
    check_runs_in_messages,
    is_about_content,
    render_chat,
)
from tokenlane.generation.request import Chat
from tokenlane.prompt import new_prompt

# Why a prompt does not go on from the last reply that has come back.
Obstacle = Literal["template", "options", "length", "cut"]


class Mark(Struct, frozen=True, gc=False):
    """What is kept of an outline."""

    length: int
    checksum: int

    @classmethod
    def of(cls, text: str) -> "Mark":
        return cls(len(text), zlib.crc32(text.encode(errors="surrogatepass")))

    def begins(self, text: str) -> bool:
        return self == Mark.of(text[: self.length])


class Returned(Struct, frozen=True, gc=False):
    """A recorded reply, as far as a later render needs it."""

    # Its place among the messages, and the JSON of the message that stands for it there.
    index: int
    placeholder: bytes
    shape: ReplyShape
    # How many ids it has together with its prompt.
    count: int
    # Of its prompt's outline, unless none has been written yet.
    mark: Mark | None
    # The checksum of its request's tools and template variables.
    options: int
    # Why no prompt can go on from it, if none can.
    obstacle: Obstacle | None
    # Whether the template had rewritten all the replies before it.
    began_anew: bool


class Rendition(Struct, frozen=True):
    # If there is a bridge, the prompt of this has no ids yet.
    rendered: Rendered
    mark: Mark | None
    obstacle: Obstacle | None
    # The reply that the prompt goes on from, by its place among those that came back.
    base: int | None = None
    bridge: EncodedBridge | None = None
    # The mark of the last reply, for it to keep if it had none.
    last_mark: Mark | None = None


class Markers(Struct, frozen=True):
    """What the server must know of a template to record a reply."""

    end_tokens: frozenset[str]
    reasoning_closer: str
    parallel_calls: bool
    # Whether the model makes up an id for each call, which the call's result must repeat.
    has_short_call_ids: bool


class Resumption(Struct, frozen=True):
    # The conversation, in which each reply is one message.
    messages: list[bytes]
    # By a reply's index: the call ids that go with its placeholder, by the indices of its results.
    renamed_results: dict[int, dict[int, str | None]]
    replies: list[Returned]
    words: Words
    keep_history: bool
    options: int


def resume(
    renderer: Renderer, chat: Chat, limits: PromptLimits, resumption: Resumption
) -> tuple[Rendition, Markers]:
    chat_format = chat_format_of(renderer, chat.chat_template, chat.has_tools)
    closer = reasoning_markers(chat_format)[1]
    traits = chat_format.traits
    has_short_ids = traits.call_ids and not traits.long_call_ids
    markers = Markers(end_tokens(chat_format), closer, traits.parallel_calls, has_short_ids)
    if resumption.replies:
        if chat.size > MAX_RUN_CHARS:
            check_runs_in_messages(chat.messages)
        if rendered := _without_last_reasoning(renderer, chat, limits, resumption):
            return Rendition(rendered, None, "template"), markers
        return _resumed(renderer, chat, limits, resumption), markers
    rendered = render_chat(renderer, chat, limits)
    text = rendered.prompt.text
    # An outline has one marker for each image, where a prompt has all of its tokens.
    if rendered.prompt.media:
        if rendered.ignored_content or is_shortened(rendered):
            return Rendition(rendered, None, None), markers
        try:
            text = _Outline(renderer, chat, resumption, []).text
        except InvalidInput:  # It has a file, which was read into text.
            return Rendition(rendered, None, None), markers
    return Rendition(rendered, Mark.of(text), None), markers


def is_shortened(rendered: Rendered) -> bool:
    """Whether turns or ids were taken out of a whole render, to make it fit."""
    return bool(rendered.prompt.dropped) or conversation_of(rendered.prompt) is None


class _Outline:
    """A conversation as the template writes it, with placeholders for some of its replies."""

    def __init__(
        self, renderer: Renderer, chat: Chat, resumption: Resumption, replies: Sequence[Returned]
    ) -> None:
        messages = JsonMessages(resumption.messages)
        for reply in replies:
            messages[reply.index] = reply.placeholder
            if reply.index in resumption.renamed_results:
                for index, call_id in resumption.renamed_results[reply.index].items():
                    result = decode(messages[index], "messages") | {"tool_call_id": call_id}
                    messages[index] = msgspec.json.encode(result)
        self.draft = draft_of(renderer, replace(chat, messages=messages))
        chat_format = self.draft.chat_format
        self.conversation = self.draft.conversation
        if resumption.keep_history:
            self.conversation = with_instructions_in_place(chat_format, self.conversation)
        self.guard = chat_format.guard(self.draft.clean)
        self.tagged = chat_format.write(self.conversation, self.guard)
        self.text = self.guard.untag(self.tagged)[0]


def _without_last_reasoning(
    renderer: Renderer, chat: Chat, limits: PromptLimits, resumption: Resumption
) -> Rendered | None:
    """A shortcut for a chat that forks at each turn, which spares its outlines.

    The last reply's reasoning is replaced by a word. If the template leaves that out, it has
    rewritten the reply, and has written the plain prompt.
    """
    last = resumption.replies[-1]
    is_likely = last.began_anew and last.shape.has_reasoning and not last.shape.call_count
    if resumption.keep_history or not is_likely or last.options != resumption.options:
        return None
    if len(chat.messages) != len(resumption.messages):
        return None  # A reply has come as several messages, so the places differ.
    word = resumption.words.thought
    messages = JsonMessages(chat.messages)
    reply = decode(messages[last.index], "messages")
    messages[last.index] = msgspec.json.encode(reply | {REASONING_FIELDS[0]: word})
    try:
        rendered = render_chat(renderer, replace(chat, messages=messages), limits)
    except InvalidInput:
        return None
    return None if is_shortened(rendered) or word in rendered.prompt.text else rendered


def _resumed(
    renderer: Renderer, chat: Chat, limits: PromptLimits, resumption: Resumption
) -> Rendition:
    """Content that the model cannot take is mended just as on the plain routes."""
    whole = replace(chat, messages=JsonMessages(resumption.messages))
    fallback = None
    for form, ignored in chain([(whole, ())], mended_chats(renderer, whole)):
        try:
            rendition = _rendition(
                renderer, chat, limits, replace(resumption, messages=form.messages)
            )
        except InvalidInput as error:
            if is_about_content(error):
                continue
            break
        if rendition.bridge:
            return replace(rendition, rendered=replace(rendition.rendered, ignored_content=ignored))
        fallback = rendition
        if set(rendition.rendered.ignored_content) <= set(ignored):
            break
    # If the fault is the client's, the plain render raises it in the usual words.
    return fallback or Rendition(render_chat(renderer, chat, limits), None, "template")


def _rendition(
    renderer: Renderer, chat: Chat, limits: PromptLimits, resumption: Resumption
) -> Rendition:
    """Where no reply can be gone on from, the prompt is that of the plain routes."""
    *earlier, last = resumption.replies
    if last.mark is None and last.options == resumption.options:
        last = replace(last, mark=_mark_of_the_past(renderer, chat, resumption))
        resumption = replace(resumption, replies=[*earlier, last])
    replies = resumption.replies
    outline = _Outline(renderer, chat, resumption, replies)
    mark = Mark.of(outline.text)
    base, obstacle = _last_intact(renderer, chat, resumption, outline)
    if base is not None:
        if obstacle:
            outline = _Outline(renderer, chat, resumption, replies[: base + 1])
        bridge = _bridge(outline, resumption.words, replies[base], limits)
        if isinstance(bridge, EncodedBridge):
            rendered = _without_ids(outline, chat, resumption.messages[replies[base].index])
            return Rendition(rendered, mark, obstacle, base, bridge, last.mark)
        obstacle = bridge
    return Rendition(render_chat(renderer, chat, limits), mark, obstacle, last_mark=last.mark)


def _last_intact(
    renderer: Renderer, chat: Chat, resumption: Resumption, outline: _Outline
) -> tuple[int | None, Obstacle | None]:
    """The place of the last reply that the prompt can go on from, and what stops a later one."""
    replies = resumption.replies
    last = replies[-1]
    if resumption.keep_history:
        if last.obstacle:
            return None, last.obstacle
        if _options_change_the_past(renderer, chat, resumption):
            return None, "options"
        return len(replies) - 1, None
    chat_format = outline.draft.chat_format
    text = outline.text

    def is_intact(place: int) -> bool:
        reply = replies[place]
        if reply.obstacle or reply.mark is None:
            return False
        how = rewrite_of(chat_format, resumption.words, text, reply.mark.length, reply.shape)
        return how is None and reply.mark.begins(text)

    base = next(filter(is_intact, reversed(range(len(replies)))), None)
    if base == len(replies) - 1 or last.obstacle:
        return base, last.obstacle
    return base, "options" if _options_change_the_past(renderer, chat, resumption) else "template"


def _options_change_the_past(renderer: Renderer, chat: Chat, resumption: Resumption) -> bool:
    """Whether the last reply's own prompt would now be another, as it would with other tools."""
    last = resumption.replies[-1]
    if last.options == resumption.options:
        return False
    return _mark_of_the_past(renderer, chat, resumption) != last.mark


def _mark_of_the_past(renderer: Renderer, chat: Chat, resumption: Resumption) -> Mark:
    """Of the conversation before the last reply, under this request's options."""
    *earlier, last = resumption.replies
    past = replace(resumption, messages=resumption.messages[: last.index])
    asking = replace(chat, add_generation_prompt=True, continue_final_message=False)
    earlier = [reply for reply in earlier if reply.index < last.index]
    return Mark.of(_Outline(renderer, asking, past, earlier).text)


def _bridge(
    outline: _Outline, words: Words, reply: Returned, limits: PromptLimits
) -> EncodedBridge | Obstacle:
    chat_format = outline.draft.chat_format
    conversation = outline.conversation
    text = bridge_of(chat_format, conversation, words, outline.tagged, reply.shape)
    if text is None or words.thought in text or words.other in text:
        return "template"
    limit = min(filter(None, (limits.limit, limits.kept)), default=None)
    if limit is not None:
        length = len(outline.guard.untag(text)[0])
        if reply.count + chat_format.core.fewest_ids(length, limit) > limit:
            return "length"
    bridge = encode_bridge(
        chat_format,
        conversation,
        outline.guard,
        text,
        reply=reply.shape,
        first_new=reply.index + 1,
        offset=reply.count,
    )
    if limit is not None and reply.count + len(bridge.ids) > limit:
        return "length"
    return bridge


def _without_ids(outline: _Outline, chat: Chat, reply_json: bytes) -> Rendered:
    """The renderer has seen only the reply's placeholder, so its own fields are checked here."""
    draft = outline.draft
    chat_format = draft.chat_format
    ignored = list(chain.from_iterable(draft.ignored_fields))
    if chat.check_fields:
        ignored += chat.check_fields(decode(reply_json, "messages"), chat_format.traits.keys)
    prompt = new_prompt([], _tools=draft.tools, reply_format=chat_format.reply_format)
    return Rendered(prompt, ignored_fields=tuple(dict.fromkeys(ignored)))
