"""The shapes of answers, and the fold of a reply's updates into one of their choices."""

from msgspec import UNSET, Struct, UnsetType

from tokenlane.reply.deltas import joined_delta, message_of
from tokenlane.reply.events import Transcript
from tokenlane.server.api.fields import Object
from tokenlane.server.api.openai.logprobs import ChatLogprobs, TextLogprobs
from tokenlane.server.usage import Usage
from tokenlane.service.choice import Scores, Update

PromptLogprobs = list[dict[int, Object] | None]


class Choice(Struct, kw_only=True):
    index: int
    message: Object | UnsetType = UNSET
    delta: Object | UnsetType = UNSET
    text: str | UnsetType = UNSET
    logprobs: Object | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class Completion(Struct, kw_only=True):
    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: Object | None = None
    kv_transfer_params: Object | UnsetType | None = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
    dropped_messages: tuple[int, ...] | UnsetType = UNSET


class Fold:
    """Updates of one reply: all of them for a whole answer, and a few for a chunk."""

    def __init__(self, logprobs: ChatLogprobs | TextLogprobs | None) -> None:
        self.logprobs = logprobs
        self.prompt_scores: Scores = ()
        self._transcript = Transcript()
        self._ids: list[int] = []

    def add(self, update: Update) -> None:
        self._transcript.add(update.events)
        self._ids += update.ids
        self.prompt_scores = self.prompt_scores or update.prompt_scores
        if self.logprobs:
            self.logprobs.add(update.scores)

    def choice(self, index: int, *, with_ids: bool) -> Choice:
        """The caller adds the message, the delta or the text."""
        choice = Choice(index=index)
        if finish := self._transcript.finish:
            choice.finish_reason = finish.reason
            choice.stop_reason = finish.stop_reason
        if self.logprobs:
            choice.logprobs = self.logprobs.as_json()
        if with_ids:
            choice.token_ids = self._ids
        return choice

    def message(self) -> Object:
        message = message_of(self._transcript)
        if not message["tool_calls"]:
            del message["tool_calls"]
        message["refusal"] = None
        return message

    def delta(self) -> Object:
        return joined_delta(self._transcript)

    def text(self) -> str:
        return self._transcript.text_of("content")


def usage_json(usage: Usage) -> Object:
    json: Object = {
        "prompt_tokens": usage.prompt_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "completion_tokens": usage.completion_tokens,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
    if usage.cached_tokens is not None:
        json["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
    return json
