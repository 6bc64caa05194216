"""`Renderer`: messages to a `Prompt`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Literal

from tokenlane import stored
from tokenlane.chat.assemble import Draft, Overflow
from tokenlane.chat.cache import SaltedCache
from tokenlane.chat.chat_format import ChatFormat
from tokenlane.chat.encoding.guard import special_tokens
from tokenlane.chat.encoding.segments import SegmentStore
from tokenlane.chat.extend import next_prompt
from tokenlane.chat.masks.example import (
    Example,
    Shares,
    check_nothing_is_lost,
    example_of,
    fitted_shares,
    shares_of,
    trained_messages,
)
from tokenlane.chat.masks.frames import Frames
from tokenlane.chat.masks.splitting import Split, split_into_examples
from tokenlane.chat.messages.conversation import (
    ChatInput,
    conversation_of,
)
from tokenlane.errors import InvalidInput
from tokenlane.once import Once
from tokenlane.plain import plain_copy
from tokenlane.prompt import Prompt, tools_of
from tokenlane.reply.formats.declared import resolve_format
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.tokenizer.checks import check_count, check_ids, check_text
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

DEFAULT_CACHE_BYTES = 64 * 2**20
# This many chat formats are kept, counting the templates that come with a call.
_KEPT_CHAT_FORMATS = 16
_KEPT_FRAMES = 64


class Renderer:
    """Shared by threads. It owns the segment cache; `cache_bytes=0` turns that off."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        chat_template: str | None = None,
        reply_format: ReplyFormat | str | Mapping[str, Any] | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        """`chat_template` is Jinja source, or the name of one of the model's templates."""
        check_count(cache_bytes, "cache_bytes")
        if chat_template is not None:
            check_text(chat_template, "chat_template")
        self._tokenizer = tokenizer
        self._chat_template = chat_template
        self._reply_format = resolve_format(reply_format)
        self._cache_bytes = cache_bytes
        # Nothing is built before the first render, so a lazy tokenizer stays unloaded.
        self._store = store = Once(lambda: SegmentStore(core_of(tokenizer), cache_bytes))
        self._compile = lru_cache(_KEPT_CHAT_FORMATS)(
            partial(_chat_format, tokenizer, store, self._reply_format)
        )
        self._frames = lru_cache(_KEPT_FRAMES)(Frames)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def render(
        self,
        messages: Sequence[object],
        *,
        tools: Sequence[object] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        reasoning_effort: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        max_prompt_tokens: int | None = None,
        overflow: Literal["error", "drop_oldest"] = "error",
        trust_control_tokens: bool = False,
        cache_salt: str | None = None,
    ) -> Prompt:
        """The prompt for OpenAI-style messages, which are never changed.

        `add_generation_prompt` is true unless the final message is continued. Calls with
        different values of `cache_salt` share nothing in the cache.
        """
        chat = ChatInput(
            messages=messages,
            tools=tools,
            tool_choice=plain_copy(tool_choice, "tool_choice"),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            reasoning_effort=reasoning_effort,
            template_kwargs=template_kwargs,
            chat_template=chat_template,
            trust_control_tokens=trust_control_tokens,
            cache_salt=cache_salt,
        )
        return draft_of(self, chat).fitted(max_prompt_tokens, overflow)

    def example(
        self,
        messages: Sequence[object],
        tools: Sequence[object] | None = None,
        last_turn_only: bool = False,
        *,
        tool_choice: str | Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        max_prompt_tokens: int | None = None,
        overflow: Literal["error", "drop_oldest"] = "error",
        trust_control_tokens: bool = False,
        cache_salt: str | None = None,
    ) -> Example:
        """A conversation's ids, and a mask of those that the model would have sampled.

        The ids are those of `render` with no generation prompt, and then the token that ends the
        last assistant turn if the template leaves it out. The mask covers each assistant message
        whose `weight` is not 0, or with `last_turn_only` just the last one. It raises where that
        would lose a system prompt or a trained turn's reasoning, which `examples` keeps.
        """
        chat = ChatInput(
            messages=messages,
            tools=tools,
            tool_choice=plain_copy(tool_choice, "tool_choice"),
            add_generation_prompt=False,
            reasoning_effort=reasoning_effort,
            template_kwargs=template_kwargs,
            chat_template=chat_template,
            trust_control_tokens=trust_control_tokens,
            cache_salt=cache_salt,
        )
        draft = draft_of(self, chat)
        trained = trained_messages(draft.conversation.messages, last_turn_only)
        prompt, shares = fitted_shares(draft, self._frames, max_prompt_tokens, overflow)
        check_nothing_is_lost(draft.conversation.messages, shares, trained)
        return example_of(prompt, shares, trained)

    def examples(
        self,
        messages: Sequence[object],
        tools: Sequence[object] | None = None,
        last_turn_only: bool = False,
        *,
        tool_choice: str | Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        max_prompt_tokens: int | None = None,
        overflow: Literal["error", "drop_oldest"] = "error",
        trust_control_tokens: bool = False,
        cache_salt: str | None = None,
    ) -> list[Example]:
        """The fewest examples that train each turn once, whole, after the ids that it is served.

        That is one example, unless the template rewrites history. The options are `example`'s.
        """
        chat = ChatInput(
            messages=messages,
            tools=tools,
            tool_choice=plain_copy(tool_choice, "tool_choice"),
            add_generation_prompt=False,
            reasoning_effort=reasoning_effort,
            template_kwargs=template_kwargs,
            chat_template=chat_template,
            trust_control_tokens=trust_control_tokens,
            cache_salt=cache_salt,
        )
        return split_of(self, chat, last_turn_only, max_prompt_tokens, overflow).examples

    def extend(
        self,
        prompt: Prompt,
        sampled_ids: Iterable[int],
        new_messages: Sequence[object],
        *,
        keep_history: bool = False,
    ) -> Prompt:
        """The next prompt, which begins with `prompt.ids` and then `sampled_ids` as they are.

        If the template would rewrite those, as many do to remove old reasoning, this raises.
        With `keep_history` it goes on from them all the same. Its `mask` has a 1 for each
        sampled id, of this call and of earlier ones.
        """
        if not isinstance(prompt, Prompt):
            raise InvalidInput("prompt must be a Prompt, as render gives.", param="prompt")
        if not isinstance(new_messages, list | tuple) or not new_messages:
            raise InvalidInput("new_messages must be a list of messages.", param="new_messages")
        conversation = conversation_of(prompt)
        has_tools = bool(conversation.tools if conversation else tools_of(prompt))
        chat_format = chat_format_of(
            self, conversation.chat_template if conversation else None, has_tools
        )
        sampled = check_ids(sampled_ids, chat_format.core.sampled_limit, "sampled_ids")
        new = plain_copy(new_messages, "new_messages")
        return next_prompt(chat_format, prompt, sampled, new, keep_history)

    __reduce__ = stored.reduce


def draft_of(renderer: Renderer, chat: ChatInput) -> Draft:
    """For the rest of the package: a chat that is checked, with the template that will write it."""
    if chat.chat_template is not None:
        check_text(chat.chat_template, "chat_template")
    chat_format = chat_format_of(renderer, chat.chat_template, chat.has_tools)
    return Draft.of(chat, chat_format, cache_of(renderer, chat.cache_salt))


def split_of(
    renderer: Renderer, chat: ChatInput, last_turn_only: bool, limit: int | None, overflow: Overflow
) -> Split:
    """For the rest of the package: a chat's examples, and why there are several."""
    draft = draft_of(renderer, chat)
    trained = trained_messages(draft.conversation.messages, last_turn_only)
    return split_into_examples(draft, trained, renderer._frames, limit, overflow)


def cache_of(renderer: Renderer, cache_salt: str | None) -> SaltedCache:
    if cache_salt is not None:
        check_text(cache_salt, "cache_salt")
    return SaltedCache(renderer._store().cache, cache_salt)


def chat_format_of(renderer: Renderer, chat_template: str | None, has_tools: bool) -> ChatFormat:
    """For the rest of the package: the chat format that a render would use."""
    return renderer._compile(source_of(renderer, chat_template, has_tools))


def message_shares(renderer: Renderer, prompt: Prompt) -> Shares | None:
    """For the rest of the package: each id's message, for a prompt straight from `render`."""
    conversation = conversation_of(prompt)
    if conversation is None:
        return None
    chat_format = chat_format_of(renderer, conversation.chat_template, bool(conversation.tools))
    return shares_of(chat_format, prompt, renderer._frames)


def source_of(renderer: Renderer, chat_template: str | None, has_tools: bool) -> str:
    templates = core_of(renderer.tokenizer).info.chat_templates
    chosen = renderer._chat_template if chat_template is None else chat_template
    if chosen is None:
        chosen = "tool_use" if has_tools and "tool_use" in templates else "default"
    if chosen in templates:
        return templates[chosen]
    if "{{" in chosen or "{%" in chosen:
        return chosen
    known = f"It has: {', '.join(sorted(templates))}." if templates else "It has none at all."
    raise InvalidInput(
        f"This model has no chat template named {chosen!r:.80}. {known} Give a name or Jinja "
        "source as chat_template (--chat-template on the command line).",
        param="chat_template",
    )


def control_ids(
    renderer: Renderer, chat_template: str | None = None, has_tools: bool = False
) -> frozenset[int]:
    """For the rest of the package: the control tokens, which a message's text never produces.

    These are the ids that the guard protects in such a render. A model that has no usable chat
    template has only its special tokens.
    """
    core = core_of(renderer.tokenizer)
    try:
        control = chat_format_of(renderer, chat_template, has_tools).control_tokens.all
    except InvalidInput:
        control = special_tokens(core)
    return frozenset(core.added_ids[marker] for marker in control)


def store_of(renderer: Renderer) -> SegmentStore:
    """For the rest of the package: the cache and its counts."""
    return renderer._store()


def _chat_format(
    tokenizer: Tokenizer, store: Once[SegmentStore], reply_format: ReplyFormat | None, source: str
) -> ChatFormat:
    return ChatFormat(core_of(tokenizer), store(), reply_format, source)
