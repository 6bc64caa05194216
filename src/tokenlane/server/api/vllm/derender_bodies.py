"""The bodies of the derender routes, in vLLM's shapes."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from tokenlane.errors import InvalidInput
from tokenlane.server.api.fields import Body, Count, Object, RawObject, TokenId
from tokenlane.server.api.openai.answers import Completion
from tokenlane.server.api.openai.bodies import ChatRequest, CompletionRequest

MAX_CHOICES = 128
Index = Annotated[int, Meta(ge=0, lt=2**31)]


class Score(Struct):
    token_id: TokenId
    logprob: float


class Scores(Score):
    top_logprobs: list[Score] | None = None


_decode_scores = msgspec.json.Decoder(Scores).decode


class Logprobs(Struct):
    """Each entry has a `token_id`, a `logprob`, and `top_logprobs` with those two fields."""

    # They stay JSON until they are read, since there can be millions of scores.
    content: list[RawObject] | None = None


class GenerateChoice(Struct):
    index: Index = 0
    token_ids: list[TokenId] | None = None
    finish_reason: str | None = None
    stop_reason: str | TokenId | None = None
    logprobs: Logprobs | None = None

    def scores(self) -> Iterator[list[tuple[int, float]]]:
        """For each id, its own score and then the best."""
        for entry in (self.logprobs and self.logprobs.content) or ():
            try:
                own = _decode_scores(entry)
            except (ValueError, RecursionError) as error:
                raise InvalidInput(f"logprobs is not valid: {error}.", param="logprobs") from None
            yield [(score.token_id, score.logprob) for score in (own, *(own.top_logprobs or ()))]


class GenerateResponse(Struct):
    """A whole response, or one chunk of a stream."""

    choices: Annotated[list[GenerateChoice], Meta(max_length=MAX_CHOICES)]
    request_id: str = ""
    usage: Object | None = None
    prompt_token_ids: list[TokenId] | None = None
    kv_transfer_params: Object | None = None

    def counted(self, name: str) -> int:
        """One of the engine's counts in `usage`, or 0."""
        count = (self.usage or {}).get(name)
        return count if type(count) is int else 0


class ChoiceState(Struct, forbid_unknown_fields=True):
    stream: str
    text_offset: Count = 0


class StreamState(Struct, forbid_unknown_fields=True):
    """Opaque: send it back unchanged with the next chunk."""

    version: Literal[1]
    choices: Annotated[dict[Index, ChoiceState], Meta(max_length=MAX_CHOICES)]


class Derender(Body, kw_only=True):
    stream: bool = False
    generate_chunk: GenerateResponse | None = None
    stream_state: StreamState | None = None


class DerenderChat(Derender, kw_only=True):
    generate_response: GenerateResponse | None = None
    prompt_tokens: Count | None = None
    prompt_token_ids: list[TokenId] | None = None
    chat_request: ChatRequest | None = None


class DerenderCompletion(Derender, kw_only=True):
    """The prompt's count and ids come as lists, one for each response, unless it streams."""

    generate_responses: list[GenerateResponse] | None = None
    prompt_tokens: Count | list[Count] | None = None
    prompt_token_ids: list[TokenId | list[TokenId]] | None = None
    completion_request: CompletionRequest | None = None


class Streamed(Struct):
    chunk: Completion
    stream_state: StreamState
