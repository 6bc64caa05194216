"""The jobs that turn a request into prompts. They run wherever the pool puts them."""

from dataclasses import replace
from itertools import repeat
from typing import Any, Literal

import msgspec

from tokenlane.chat.conversation import conversation_of
from tokenlane.chat.fitting import PromptTooLong
from tokenlane.chat.renderer import Renderer
from tokenlane.chat.truncation import truncate
from tokenlane.errors import InvalidInput
from tokenlane.id_runs import Run
from tokenlane.prompt import Prompt, count_ids, new_prompt, runs_of
from tokenlane.tokenizer.backends import Span
from tokenlane.tokenizer.checks import check_ids, check_text
from tokenlane.tokenizer.core import CHUNK_CHARS
from tokenlane.tokenizer.tokenizer import Side, core_of


class Room(msgspec.Struct, frozen=True, kw_only=True):
    """How long a prompt may be, and what to do with a longer one."""

    context: int | None = None
    # Ids that the reply will need.
    reserved: int = 0
    max_prompt_tokens: int | None = None
    overflow: Literal["error", "drop_oldest"] = "error"
    # As vLLM's `truncate_prompt_tokens`: -1 means all that the context has room for.
    truncate: int | None = None
    side: Side = "left"

    @property
    def limit(self) -> int | None:
        if self.context is None:
            return self.max_prompt_tokens
        free = self.context - max(self.reserved, 1)
        if free < 1:
            raise InvalidInput(
                f"max_tokens is {self.reserved}, which leaves no room for a prompt in a context "
                f"of {self.context} tokens. Lower it.",
                param="max_tokens",
            )
        return min(free, self.max_prompt_tokens or free)

    @property
    def kept(self) -> int | None:
        if self.truncate == -1:
            return self.limit
        if self.truncate is not None and not 0 < self.truncate <= (self.context or self.truncate):
            raise InvalidInput(
                f"truncate_prompt_tokens is {self.truncate}, but must be -1, or from 1 to the "
                f"context length ({self.context}).",
                param="truncate_prompt_tokens",
            )
        return self.truncate

    def check(self, count: int, param: str, bound: str = "") -> None:
        if (limit := self.limit) is not None and count > limit:
            raise InvalidInput(
                f"The prompt has {bound}{count} tokens but the limit is {limit}. Shorten it"
                f"{', or set truncate_prompt_tokens' if self.context else ''}.{self.explanation}",
                param=param,
            )

    @property
    def explanation(self) -> str:
        if self.context is None or self.limit == self.max_prompt_tokens:
            return ""
        return f" (The context is {self.context}, less {max(self.reserved, 1)} for the reply.)"


class Rendered(msgspec.Struct, frozen=True):
    prompt: Prompt
    offsets: list[Span] | None = None
    spellings: list[str] | None = None
    # How many tool calls the conversation holds.
    earlier_calls: int = 0


class Extras(msgspec.Struct, frozen=True, kw_only=True):
    add_special_tokens: bool
    offsets: bool = False
    spellings: bool = False


def chat_prompt(
    renderer: Renderer, messages: Any, options: dict[str, Any], room: Room, extras: Extras
) -> Rendered:
    kept = room.kept
    limit = room.limit if kept is None or room.overflow != "error" else None
    try:
        prompt = renderer.render(
            messages, max_prompt_tokens=limit, overflow=room.overflow, **options
        )
    except PromptTooLong as error:
        raise InvalidInput(f"{error}{room.explanation}", param=error.param) from None
    kept_messages = request.messages if (request := conversation_of(prompt)) else ()
    calls = sum(map(len, filter(None, map(dict.get, kept_messages, repeat("tool_calls")))))
    offsets = _chat_offsets(renderer, prompt) if extras.offsets else None
    if extras.add_special_tokens:
        prompt, offsets = _with_special_tokens(renderer, prompt, offsets)
    if kept is not None:
        prompt = truncate(renderer.tokenizer, prompt, kept, room.side)
        offsets = offsets and (offsets[-kept:] if room.side == "left" else offsets[:kept])
    if kept is not None or extras.add_special_tokens:
        room.check(count_ids(prompt), "messages")
    spellings = _spellings(renderer, prompt) if extras.spellings else None
    return Rendered(prompt, offsets, spellings, calls)


def text_prompts(
    renderer: Renderer, prompts: list[str | list[int]], room: Room, extras: Extras
) -> list[Rendered]:
    return [_text_prompt(renderer, prompt, room, extras) for prompt in prompts]


def detokenize(renderer: Renderer, ids: list[int], skip_special_tokens: bool) -> str:
    core = core_of(renderer.tokenizer)
    return core.vocabulary().decode(check_ids(ids, core.vocab_size, "tokens"), skip_special_tokens)


def _text_prompt(
    renderer: Renderer, given: str | list[int], room: Room, extras: Extras
) -> Rendered:
    tokenizer, kept, offsets = renderer.tokenizer, room.kept, None
    if isinstance(given, str):
        check_text(given, "prompt")
        if kept is None and (limit := room.limit) is not None:
            room.check(core_of(tokenizer).fewest_ids(len(given), limit), "prompt", "at least ")
        options: dict[str, Any] = {
            "add_special_tokens": extras.add_special_tokens,
            "max_length": kept,
            "truncation_side": room.side,
        }
        if extras.offsets:
            ids, offsets = tokenizer.encode_with_offsets(given, **options)
        else:
            ids = tokenizer.encode(given, **options)
    else:
        ids = check_ids(given, tokenizer.vocab_size, "prompt")
        if kept is not None:
            ids = ids[-kept:] if room.side == "left" else ids[:kept]
    room.check(len(ids), "prompt")
    # Serialising holds the GIL, so a huge prompt is done in parts.
    runs = [Run.of(ids[at : at + CHUNK_CHARS]) for at in range(0, len(ids), CHUNK_CHARS)]
    prompt = new_prompt(runs)
    return Rendered(prompt, offsets, _spellings(renderer, prompt) if extras.spellings else None)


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
    before, after = pipeline.prefix_ids, pipeline.suffix_ids
    if tuple(prompt.ids[: len(before)]) == before:
        before = ()
    media = tuple(replace(item, offset=item.offset + len(before)) for item in prompt.media)
    prompt = new_prompt([Run.of(before), *runs_of(prompt), Run.of(after)], like=prompt, media=media)
    return prompt, offsets and [(0, 0)] * len(before) + offsets + [(0, 0)] * len(after)
