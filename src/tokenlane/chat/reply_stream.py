"""`ReplyStream`: one request's sampled ids as OpenAI's deltas and message."""

from collections.abc import Iterable
from typing import Any

from tokenlane.chat.learning.choose import own_format
from tokenlane.chat.messages.conversation import conversation_of
from tokenlane.chat.turn_end import ending_at, own_turn_end
from tokenlane.prompt import Prompt, tools_of, with_format
from tokenlane.reply.detokenizer import Reason, Stops, check_reason
from tokenlane.reply.events import (
    BlockStart,
    BlockText,
    Delta,
    Event,
    Finish,
    Transcript,
    call_delta,
    message_of,
    text_delta,
)
from tokenlane.reply.reader import ReplyReader, ReplyRules
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of


class ReplyStream:
    """Streams deltas of reasoning, content and tool calls.

    Calls are parsed if the prompt has tools, unless `parse_tools` says otherwise. Stop strings
    look only at content, unless `stop_anywhere` has them look at all that the model writes.

    `finish_reason` is None until the end, and "tool_calls" if the reply stopped after a call.
    `stop_reason` is the stop string or the stop id that ended it.
    """

    __slots__ = (
        "__weakref__",
        "_block",
        "_pieces",
        "_reader",
        "_transcript",
        "finish_reason",
        "stop_reason",
    )

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
        *,
        skip_special_tokens: bool = True,
        stop: str | Iterable[str] | None = (),
        stop_token_ids: Iterable[int] | None = (),
        min_tokens: int = 0,
        include_stop_str_in_output: bool = False,
        ignore_eos: bool = False,
        stop_anywhere: bool = False,
        parse_tools: bool | None = None,
    ) -> None:
        stops = Stops(
            skip_special_tokens=skip_special_tokens,
            stop=stop,
            stop_token_ids=stop_token_ids,
            min_tokens=min_tokens,
            include_stop_str_in_output=include_stop_str_in_output,
            ignore_eos=ignore_eos,
        )
        rules = ReplyRules(stop_anywhere=stop_anywhere, parse_tools=parse_tools)
        core = core_of(tokenizer)
        if isinstance(prompt, Prompt):
            prompt = _with_models_defaults(core, prompt, parse_tools)
        self._reader = ReplyReader(core, prompt, stops, rules)
        self._transcript = Transcript()
        # The open block, and its text in the transcript.
        self._block = self._reader.blocks.block
        self._pieces: list[str] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The OpenAI message that the deltas so far add up to."""
        return message_of(self._transcript)

    @property
    def token_count(self) -> int:
        """The ids taken so far. The one that ends the reply is the last."""
        return self._reader.token_count

    @property
    def in_reasoning(self) -> bool:
        """Whether reasoning is open after the prompt and the ids so far."""
        return self._reader.in_reasoning

    @property
    def reasoning_end_id(self) -> int | None:
        """The id that leads from reasoning to the answer, if that takes a single token."""
        return self._reader.reasoning_end_id

    def token_bytes(self, token_id: int) -> bytes:
        """A sampled id's true bytes, for logprobs. An id in the padded range has none."""
        return self._reader.token_bytes(token_id)

    def push(self, ids: int | Iterable[int]) -> list[dict[str, Any]]:
        """The new deltas. After the end there are none."""
        # An ordinary token needs no event.
        if text := self._reader.take_plain(ids):
            self._pieces.append(text)
            return [text_delta(self._block, text)]
        return self._deltas(self._reader.read(ids))

    def finish(self, reason: Reason = "length") -> list[dict[str, Any]]:
        """End the stream, and give what was held back. An earlier ending wins.

        The reason is "length", "abort", "error", or "stop" if the engine keeps the end id back.
        """
        check_reason(reason)
        return self._deltas(self._reader.end(reason))

    def _deltas(self, events: list[Event]) -> list[dict[str, Any]]:
        deltas = []
        for event in events:
            if type(event) is Delta:
                self._block = event.block
                self._pieces.append(event.text)
                deltas.append(text_delta(event.block, event.text))
            elif type(event) is BlockStart:
                self._block = event.block
                self._pieces = []
                self._transcript.block_texts.append(BlockText(event.block, self._pieces))
                if event.block.kind == "call":
                    deltas.append(call_delta(event.block))
            elif type(event) is Finish:
                self.finish_reason = event.reason
                self.stop_reason = event.stop_reason
        return deltas


def _with_models_defaults(core: Core, prompt: Prompt, parse_tools: bool | None) -> Prompt:
    """The model's own template tells what a prompt does not: a format, and the end of a turn."""
    has_tools = bool(tools_of(prompt) if parse_tools is None else parse_tools)
    reply_format = prompt.reply_format or own_format(core.info, has_tools).format
    if conversation_of(prompt) is None:
        reply_format = ending_at(core, reply_format, own_turn_end(core, has_tools))
    return prompt if reply_format is prompt.reply_format else with_format(prompt, reply_format)
