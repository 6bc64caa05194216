"""Scores in the shapes of OpenAI's `logprobs`, and of vLLM's `prompt_logprobs`."""

import math
from collections.abc import Sequence

from tokenlane.api.fields import Object
from tokenlane.api.json_parts import LongList
from tokenlane.generation.updates import Score, Scores

# OpenAI's number for a token that is impossible.
_LOWEST = -9999.0


class ChatLogprobs:
    def __init__(self) -> None:
        self._content = LongList()

    def add(self, scores: Scores) -> None:
        self._content.extend(chat_entries(scores))

    def as_json(self) -> Object:
        return {"content": self._content, "refusal": None}


class TextLogprobs:
    def __init__(self, offset: int) -> None:
        # Where the next token's text begins.
        self.offset = offset
        self._offsets = LongList()
        self._logprobs = LongList()
        self._tokens = LongList()
        self._best = LongList()

    def add(self, scores: Scores) -> None:
        self._add_tokens([own for own, *_ in scores])
        self._logprobs.extend([_number(own.logprob) for own, *_ in scores])
        self._best.extend([_by_name(best) for _, *best in scores])

    def add_prompt(self, scores: Scores) -> None:
        """Nothing predicts a prompt's first token, so it has no score."""
        self._add_tokens([scores[0][0]])
        self._logprobs.extend([None])
        self._best.extend([None])
        self.add(scores[1:])

    def as_json(self) -> Object:
        return {
            "text_offset": self._offsets,
            "token_logprobs": self._logprobs,
            "tokens": self._tokens,
            "top_logprobs": self._best,
        }

    def _add_tokens(self, scores: list[Score]) -> None:
        offsets = []
        for score in scores:
            offsets.append(self.offset)
            self.offset += _chars_begun(score.token)
        self._offsets.extend(offsets)
        self._tokens.extend([_name(score.token) for score in scores])


def chat_entries(scores: Scores) -> list[Object]:
    return [_entry(own) | {"top_logprobs": list(map(_entry, best))} for own, *best in scores]


def prompt_logprobs(scores: Scores) -> list[dict[int, Object] | None]:
    """An id that is not among the best has no rank."""
    places: list[dict[int, Object] | None] = [None]
    for own, *best in scores[1:]:
        place = {own.token_id: _ranked(own, None)}
        place |= {score.token_id: _ranked(score, rank) for rank, score in enumerate(best, 1)}
        places.append(place)
    return places


def _ranked(score: Score, rank: int | None) -> Object:
    text = score.token.decode(errors="replace")
    return {"logprob": _number(score.logprob), "rank": rank, "decoded_token": text}


def _entry(score: Score) -> Object:
    text = score.token.decode(errors="replace")
    return {"token": text, "logprob": _number(score.logprob), "bytes": list(score.token)}


def _by_name(scores: Sequence[Score]) -> dict[str, float | None]:
    by_name: dict[str, float | None] = {}
    for score in scores:
        by_name.setdefault(_name(score.token), _number(score.logprob))
    return by_name


def _number(logprob: float) -> float | None:
    """A token whose score the engine did not give has none."""
    if math.isnan(logprob):
        return None
    return logprob if math.isfinite(logprob) else _LOWEST


def _chars_begun(data: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in data)


def _name(data: bytes) -> str:
    """Part of a character is written as OpenAI writes it, so that two such keys differ."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
