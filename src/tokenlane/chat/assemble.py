"""The stages of a render, in order: template, images, ids."""

from functools import partial
from typing import Literal, Self

from msgspec import Struct, structs

from tokenlane.chat.cache import SaltedCache
from tokenlane.chat.chat_format import ChatFormat
from tokenlane.chat.encoding.guard import Guard
from tokenlane.chat.media.slots import Slots, find_images
from tokenlane.chat.messages.conversation import ChatInput, Conversation, JsonMessages
from tokenlane.chat.overflow import TooLong, drop_oldest
from tokenlane.chat.templates.probe import Message
from tokenlane.errors import InvalidInput, TooMuchHistory
from tokenlane.prompt import (
    Media,
    Prompt,
    Run,
    count_ids,
    join_ids,
    new_prompt,
)
from tokenlane.tokenizer.checks import check_count
from tokenlane.tools import Tool, callable_tools

Overflow = Literal["error", "drop_oldest"]


class Draft(Struct, frozen=True):
    """All that a prompt is made from."""

    chat_format: ChatFormat
    conversation: Conversation
    # The tools that the reply may call.
    tools: list[Tool] | None
    # The messages and tools that were read before, and found to need none of the guard's tags.
    clean: list[object]
    # A server gives its messages as JSON, and passes the ids on as JSON too.
    is_json: bool
    # For such messages, the names that `ChatInput.check_fields` gave.
    ignored_fields: list[tuple[str, ...]]

    @classmethod
    def of(cls, chat: ChatInput, chat_format: ChatFormat, cache: SaltedCache) -> Self:
        reader = chat_format.reader(cache)
        tools = reader.tools(chat.tools)
        in_effect = reader.tools(chat.tools_in_effect) if chat.tools_in_effect else tools
        may_call = callable_tools(in_effect, chat.tool_choice)
        is_json = type(chat.messages) is JsonMessages
        conversation = reader.conversation(chat, tools)
        return cls(
            chat_format, conversation, may_call, reader.clean, is_json, reader.ignored_fields
        )

    def fitted(self, limit: int | None, overflow: Overflow, spare: int = 0) -> Prompt:
        """Turns are dropped if `overflow` allows. `spare` more ids must fit the limit too."""
        if limit is not None:
            check_count(limit, "max_prompt_tokens", least=1)
        if overflow not in ("error", "drop_oldest"):
            raise InvalidInput(
                f'overflow must be "error" or "drop_oldest", not {overflow!r:.40}.',
                param="overflow",
            )
        assemble = partial(self._assemble, limit and limit - spare)
        try:
            try:
                return assemble(range(0))
            except (TooLong, TooMuchHistory):
                if overflow == "error":
                    raise
                return drop_oldest(self.conversation.messages, assemble)
        except TooLong as error:
            if spare:
                error = TooLong(error.count + spare, f"{error.count + spare} tokens")
            raise error.explain(limit or 0, overflow != "error") from None

    def _assemble(self, limit: int | None, dropped: range) -> Prompt:
        """Raises `TooLong` if the prompt has more ids than `limit`."""
        chat_format = self.chat_format
        conversation = self.conversation
        if dropped:
            kept = conversation.messages[: dropped.start] + conversation.messages[dropped.stop :]
            conversation = structs.replace(conversation, messages=kept)
        guard = chat_format.guard(self.clean)
        pieces = chat_format.write_pieces(conversation, guard)
        if limit is not None and (length := sum(map(len, pieces))) > limit:
            if guard.tag:
                length = len(guard.untag("".join(pieces))[0])
            if (least := chat_format.core.fewest_ids(length, limit)) > limit:
                raise TooLong(least, f"{length} characters, so at least {least} tokens,")
        # Images are placed in the order in which the template wrote them.
        shown = chat_format.arranged(conversation) if chat_format.traits.images else []
        texts, runs, media = encode_text(
            chat_format, conversation, guard, pieces, shown, limit, not self.is_json
        )
        prompt = new_prompt(
            runs,
            _texts=texts,
            media=media,
            _tools=self.tools,
            reply_format=chat_format.reply_format,
            dropped=tuple(dropped),
            _conversation=conversation,
        )
        if limit is not None and (count := count_ids(prompt)) > limit:
            raise TooLong(count, f"{count} tokens")
        return prompt


def encode_text(
    chat_format: ChatFormat,
    conversation: Conversation,
    guard: Guard,
    pieces: list[str],
    messages: list[Message],
    limit: int | None = None,
    reads_numbers: bool = True,
) -> tuple[list[str], list[Run], tuple[Media, ...]]:
    """The text without the guard's tags, its ids, and the images of those messages."""
    slots = None
    if chat_format.traits.images and (images := find_images(messages)):
        slots = Slots(chat_format.core, images, limit)
        pieces = [slots.expand("".join(pieces))]
    runs = chat_format.encode(pieces, conversation, guard, reads_numbers)
    if guard.tag:
        pieces = [guard.untag("".join(pieces))[0]]
    if slots is None:
        return pieces, runs, ()
    # Each token of an image is a run of its own. So many are slow to join, so that is done once.
    ids = join_ids(runs)
    return pieces, [Run.of(ids)], slots.locate(ids)
