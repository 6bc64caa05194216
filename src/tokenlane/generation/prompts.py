"""The jobs that turn an input into prompts that fit. They run wherever the pool puts them."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

from msgspec import Struct, structs

from tokenlane.chat.learning.choose import own_format
from tokenlane.chat.messages.conversation import conversation_of, decode
from tokenlane.chat.renderer import Renderer, chat_format_of, draft_of
from tokenlane.errors import Avoidable, ContextExceeded, InvalidInput
from tokenlane.generation.mending import mended_chats
from tokenlane.generation.request import Chat, Fit, Texts, needs_tokenizer
from tokenlane.prompt import Prompt, Run, count_ids, new_prompt, runs_of
from tokenlane.tokenizer.backends import Span
from tokenlane.tokenizer.checks import check_ids, check_text
from tokenlane.tokenizer.core import CHUNK_CHARS
from tokenlane.tokenizer.tokenizer import Side, Tokenizer, core_of
from tokenlane.tools import callable_tools, check_tools

MAX_RUN_CHARS = 4 * 2**20
_BREAKS = ' \n,.:;"，。、'


class PromptLimits(Struct, frozen=True):
    fit: Fit = Fit()
    context: int | None = None
    # The ids that the reply will need.
    reserved: int = 0

    @property
    def limit(self) -> int | None:
        """The most ids that a prompt may have."""
        asked = self.fit.max_prompt_tokens
        if self.context is None:
            return asked
        free = self.context - self.reserved
        if free < 1:
            raise InvalidInput(
                f"max_tokens is {self.reserved}, which leaves no room for a prompt: the maximum "
                f"context length is {self.context} tokens. Lower it.",
                param="max_tokens",
            )
        return min(free, asked or free)

    @property
    def kept(self) -> int | None:
        """How many ids are left after truncation, if that was asked for."""
        count = self.fit.truncate
        if count is None:
            return None
        if count == -1:
            return self.limit
        if not 0 < count <= (self.context or count):
            raise InvalidInput(
                f"truncate_prompt_tokens is {count}, but must be -1, or from 1 to the "
                f"context length ({self.context}).",
                param="truncate_prompt_tokens",
            )
        return count

    def truncated(self, ids: list[int]) -> list[int]:
        kept = self.kept
        if kept is None:
            return ids
        return ids[-kept:] if self.fit.side == "left" else ids[:kept]

    def check(self, count: int, param: str, *, is_exact: bool = True) -> None:
        limit = self.limit
        if limit is None or count <= limit:
            return
        size = count if is_exact else f"at least {count}"
        problem = f"The prompt has {size} tokens but the limit is {limit}."
        advice = "Shorten it, or set truncate_prompt_tokens." if self.context else "Shorten it."
        raise ContextExceeded(self.explained(problem, count), advice, option=None, param=param)

    def explained(self, problem: str, count: int) -> str:
        """Clients know this error by Anthropic's wording or by OpenAI's, so it has both."""
        details = f"The prompt is too long: {count} tokens > {self.limit} maximum."
        if self.context:
            for_reply = f", less {self.reserved} for the reply" if self.reserved else ""
            details += f" The maximum context length is {self.context} tokens{for_reply}."
        return f"{problem} ({details})"


class Rendered(Struct, frozen=True):
    prompt: Prompt
    offsets: list[Span] | None = None
    spellings: list[str] | None = None
    # How many tool calls the conversation holds.
    earlier_calls: int = 0
    # The fields of its messages that nobody defines.
    ignored_fields: tuple[str, ...] = ()
    # The kinds of its content that the model does not get as they were sent.
    ignored_content: tuple[str, ...] = ()


def render_chat(renderer: Renderer, chat: Chat, limits: PromptLimits) -> Rendered:
    """The chat as it is, or else the first of its mended forms that renders."""
    try:
        return _render_chat(renderer, chat, limits)
    except InvalidInput as error:
        if not is_about_content(error):
            raise
        refusal = error
    for mended, ignored in mended_chats(renderer, chat):
        try:
            return structs.replace(_render_chat(renderer, mended, limits), ignored_content=ignored)
        except InvalidInput as error:
            if not is_about_content(error):
                raise
            refusal = error
    raise refusal


def is_about_content(error: InvalidInput) -> bool:
    """A client can shorten a history that is too long, so that is not mended."""
    is_in_messages = (error.param or "").partition(".")[0] == "messages"
    return is_in_messages and not isinstance(error, Avoidable)


def _render_chat(renderer: Renderer, chat: Chat, limits: PromptLimits) -> Rendered:
    if chat.size > MAX_RUN_CHARS:
        check_runs_in_messages(chat.messages)
    kept = limits.kept
    fit = limits.fit
    truncates_later = kept is not None and fit.overflow == "error"
    limit = None if truncates_later else limits.limit
    draft = draft_of(renderer, chat)
    try:
        prompt = draft.fitted(limit, fit.overflow)
    except ContextExceeded as error:
        problem = limits.explained(error.problem, error.count)
        raise ContextExceeded(
            problem, error.advice, option=error.option, param=error.param
        ) from None
    earlier_calls = _count_calls(prompt)
    offsets = _chat_offsets(renderer, prompt) if chat.wants_offsets else None
    if chat.add_special_tokens:
        prompt, offsets = _with_special_tokens(renderer, prompt, offsets)
    if kept is not None:
        prompt = truncate(renderer.tokenizer, prompt, kept, fit.side)
        if offsets:
            offsets = offsets[-kept:] if fit.side == "left" else offsets[:kept]
    if kept is not None or chat.add_special_tokens:
        limits.check(count_ids(prompt), "messages")
    spellings = _spellings(renderer, prompt) if chat.wants_spellings else None
    ignored = tuple(dict.fromkeys(chain.from_iterable(draft.ignored_fields)))
    return Rendered(prompt, offsets, spellings, earlier_calls, ignored)


def encode_texts(renderer: Renderer, texts: Texts, limits: PromptLimits) -> list[Rendered]:
    rendered: list[Rendered] = []
    try:
        for given in texts.prompts:
            rendered.append(_encode_text(renderer, given, texts, limits))
    except ContextExceeded as error:
        place = f" It is {texts.param}[{len(rendered)}]." if len(texts.prompts) > 1 else ""
        raise ContextExceeded(
            error.problem + place, error.advice, option=None, param=error.param
        ) from None
    return rendered


def take_ids(given: str | list[int], limits: PromptLimits, id_limit: int, param: str) -> Prompt:
    """A prompt that needs no tokenizer."""
    if isinstance(given, str):
        raise needs_tokenizer("A prompt of text", param)
    ids = limits.truncated(check_ids(given, id_limit, param))
    limits.check(len(ids), param)
    return _prompt_of(ids)


def adopt_ids(
    renderer: Renderer, source: Chat | Texts, prompt_ids: list[list[int]]
) -> list[Rendered]:
    """Prompts for ids that were made of `source` before, with what their replies need."""
    tools = None
    reply_format = None
    if isinstance(source, Chat):
        offered = check_tools(decode(source.tools_in_effect or source.tools or b"null", "tools"))
        tools = callable_tools(offered, source.tool_choice)
        try:
            reply_format = chat_format_of(renderer, source.chat_template, bool(tools)).reply_format
        except InvalidInput:  # A model with no chat template still has replies.
            reply_format = own_format(core_of(renderer.tokenizer).info, bool(tools)).format
    prompts = []
    for ids in prompt_ids:
        run = Run.of(check_ids(ids, renderer.tokenizer.vocab_size, "prompt_token_ids"))
        prompts.append(Rendered(new_prompt([run], _tools=tools, reply_format=reply_format)))
    return prompts


def detokenize(
    renderer: Renderer, lists: list[list[int]], skip_special_tokens: bool, param: str
) -> list[str]:
    core = core_of(renderer.tokenizer)
    decode = core.vocabulary().decode
    return [decode(check_ids(ids, core.vocab_size, param), skip_special_tokens) for ids in lists]


def _encode_text(
    renderer: Renderer, given: str | list[int], texts: Texts, limits: PromptLimits
) -> Rendered:
    tokenizer = renderer.tokenizer
    offsets = None
    if isinstance(given, str):
        check_text(given, texts.param)
        check_runs(given, texts.param)
        if limits.kept is None and (limit := limits.limit) is not None:
            fewest = core_of(tokenizer).fewest_ids(len(given), limit)
            limits.check(fewest, texts.param, is_exact=False)
        options: dict[str, Any] = {
            "add_special_tokens": texts.add_special_tokens,
            "split_special_tokens": texts.split_special_tokens,
            "max_length": limits.kept,
            "truncation_side": limits.fit.side,
        }
        if texts.wants_offsets:
            ids, offsets = tokenizer.encode_with_offsets(given, **options)
        else:
            ids = tokenizer.encode(given, **options)
        limits.check(len(ids), texts.param)
        prompt = _prompt_of(ids)
    else:
        prompt = take_ids(given, limits, tokenizer.vocab_size, texts.param)
    spellings = _spellings(renderer, prompt) if texts.wants_spellings else None
    return Rendered(prompt, offsets, spellings)


def _prompt_of(ids: list[int]) -> Prompt:
    # Writing ids as JSON holds the GIL, so a huge prompt is done in parts.
    starts = range(0, len(ids), CHUNK_CHARS)
    return new_prompt([Run.of(ids[start : start + CHUNK_CHARS]) for start in starts])


def _count_calls(prompt: Prompt) -> int:
    conversation = conversation_of(prompt)
    if conversation is None:
        return 0
    return sum([len(each["tool_calls"]) for each in conversation.messages if "tool_calls" in each])


def _spellings(renderer: Renderer, prompt: Prompt) -> list[str]:
    return list(map(core_of(renderer.tokenizer).spelling, prompt.ids))


def _chat_offsets(renderer: Renderer, prompt: Prompt) -> list[Span]:
    ids, offsets = renderer.tokenizer.encode_with_offsets(prompt.text, add_special_tokens=False)
    if ids != prompt.ids:
        raise InvalidInput(
            "There are no offsets for a conversation whose text spells a control token. "
            "Turn return_token_offsets off.",
            param="return_token_offsets",
        )
    return offsets


def _with_special_tokens(
    renderer: Renderer, prompt: Prompt, offsets: list[Span] | None
) -> tuple[Prompt, list[Span] | None]:
    """BOS and EOS, except a BOS that the template wrote itself."""
    pipeline = core_of(renderer.tokenizer).pipeline
    before = pipeline.prefix_ids
    after = pipeline.suffix_ids
    if tuple(prompt.ids[: len(before)]) == before:
        before = ()
    media = tuple(replace(item, offset=item.offset + len(before)) for item in prompt.media)
    prompt = new_prompt([Run.of(before), *runs_of(prompt), Run.of(after)], like=prompt, media=media)
    if offsets:
        offsets = [(0, 0)] * len(before) + offsets + [(0, 0)] * len(after)
    return prompt, offsets


def check_runs(text: str, param: str) -> None:
    start = 0
    while len(text) - start > MAX_RUN_CHARS:
        last_break = max(text.rfind(char, start, start + MAX_RUN_CHARS + 1) for char in _BREAKS)
        if last_break < 0:
            raise InvalidInput(
                f"{param} has over {MAX_RUN_CHARS:,} characters in a row with no space, line "
                "break or punctuation. Break that text up.",
                param=param,
            )
        start = last_break + 1


def check_runs_in_messages(messages: Iterable[bytes]) -> None:
    """Each message is JSON. An image is a long run too, but it is not encoded as text."""
    values = [decode(json, "messages") for json in messages if len(json) > MAX_RUN_CHARS]
    while values:
        match values.pop():
            case str(text):
                check_runs(text, "messages")
            case list(items):
                values += items
            case dict(fields) if fields.get("type") in (None, "text", "function"):
                values += fields.values()


def truncate(tokenizer: Tokenizer, prompt: Prompt, count: int, side: Side) -> Prompt:
    """`side` is where ids are taken away."""
    excess = count_ids(prompt) - count
    if excess <= 0:
        return prompt
    start = excess if side == "left" else 0
    moved = (replace(item, offset=item.offset - start) for item in prompt.media)
    media = tuple(item for item in moved if -item.length < item.offset < count)
    if any(item.offset < 0 or item.offset + item.length > count for item in media):
        raise InvalidInput(
            f"Keeping {count} tokens would cut into an image. Keep more, or leave the image out.",
            param="truncate_prompt_tokens",
        )
    ids = prompt.ids[start : start + count]
    text = tokenizer.decode(ids)
    return new_prompt([Run.of(ids)], like=prompt, _texts=[text], media=media, _conversation=None)
