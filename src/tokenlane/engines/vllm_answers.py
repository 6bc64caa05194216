"""What vLLM answers, on either of the routes that generate from ids."""

from collections.abc import Sequence

from msgspec import Struct

from tokenlane.errors import EngineError

Scores = list[tuple[int, float]]


class Text(Struct):
    prompt: str


class Score(Struct):
    logprob: float
    token_id: int | None = None
    # Older versions write the id here, as "token_id:7".
    token: str = ""

    def pair(self) -> tuple[int, float]:
        return _id_in(self.token) if self.token_id is None else self.token_id, self.logprob


class Entry(Score):
    top_logprobs: list[Score] = []


class Logprobs(Struct):
    """The completions route has the first two fields, and the generate route the last."""

    token_logprobs: list[float] = []
    top_logprobs: list[dict[str, float] | None] = []
    content: list[Entry] | None = None


PromptLogprobs = list[dict[int, Score] | None]


class Choice(Struct):
    token_ids: list[int] | None
    finish_reason: str | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: PromptLogprobs | None = None

    def scores(self, count: int | None) -> Sequence[Scores]:
        """For each id, its own score and then the `count` best."""
        given = self.logprobs
        if given is None:
            return ()
        if given.content is not None:
            return [
                [entry.pair(), *_best([score.pair() for score in entry.top_logprobs], count)]
                for entry in given.content
            ]
        rows = zip(self.token_ids or (), given.token_logprobs, given.top_logprobs, strict=True)
        return [
            [(token_id, own), *_best([(_id_in(key), p) for key, p in (top or {}).items()], count)]
            for token_id, own, top in rows
        ]


class PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens_details: PromptDetails | None = None


class Answer(Struct):
    """A whole answer, or one event of a stream."""

    choices: list[Choice]
    usage: Usage | None = None
    # The generate route has these two here, and not in a choice.
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None

    @property
    def cached_tokens(self) -> int | None:
        details = self.usage.prompt_tokens_details if self.usage else None
        return details.cached_tokens if details else None

    def prompt_scores(self, ids: list[int], count: int) -> list[Scores]:
        places = self.prompt_logprobs or self.choices[0].prompt_logprobs or []
        if len(places) != len(ids):
            raise EngineError("vLLM did not score each id of the prompt. Check its log.")
        scores = []
        for token_id, place in zip(ids[1:], places[1:], strict=True):
            logprobs = {key: score.logprob for key, score in (place or {}).items()}
            scores.append([(token_id, logprobs[token_id]), *_best(list(logprobs.items()), count)])
        return scores


def _best(scores: Scores, count: int | None) -> Scores:
    """vLLM lists the sampled id too, first and perhaps again."""
    return sorted(dict(scores).items(), key=lambda score: -score[1])[:count]


def _id_in(name: str) -> int:
    return int(name.removeprefix("token_id:"))
