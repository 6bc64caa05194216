"""What the local engine does around each token. Importing this imports torch."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import RepetitionPenaltyLogitsProcessor

from tokenlane.engines.engine import Sampling, Step
from tokenlane.errors import InvalidInput
from tokenlane.grammar.matcher import Matcher


class Hooks:
    """A logits processor and a stopping criterion for one reply."""

    def __init__(
        self, sampling: Sampling, send: Callable[[Step], bool], prompt_logprobs: Any
    ) -> None:
        """The `prompt_logprobs` go out with the first step."""
        self._sampling = sampling
        self._send = send
        self._prompt_logprobs = prompt_logprobs
        self._sampled: list[int] = []
        self._counts: Counter[int] = Counter()
        self._logprobs: Any = None

    def process(self, ids: Any, scores: Any) -> Any:
        sampling = self._sampling
        if sampling.logprobs is not None:
            self._logprobs = scores[0].log_softmax(-1)
        if sampling.repetition_penalty != 1:
            penalize = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
            scores = penalize(ids, scores)
        logits = scores[0].clone()
        for token_id, bias in sampling.logit_bias.items():
            logits[token_id] += bias
        if self._counts and (sampling.presence_penalty or sampling.frequency_penalty):
            counts = logits.new_tensor(list(self._counts.values()))
            penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
            logits[list(self._counts)] -= penalties
        return logits.masked_fill(~self._allowed(len(logits)).to(logits.device), -math.inf)[None]

    def after_token(self, ids: Any, scores: Any, **_: Any) -> Any:
        sampling = self._sampling
        token_id = int(ids[0, -1])
        self._sampled.append(token_id)
        self._counts[token_id] += 1
        if sampling.grammar:
            sampling.grammar.accept(token_id)
        step = Step([token_id])
        if sampling.logprobs is not None:
            step = Step([token_id], [_scores(self._logprobs, token_id, sampling.logprobs)])
        if token_id in sampling.stop_ids:
            step = step._replace(finish_reason="stop")
        elif len(self._sampled) == sampling.max_tokens:
            step = step._replace(finish_reason="length")
        if len(self._sampled) == 1:
            step = step._replace(prompt_logprobs=self._prompt_logprobs)
        return torch.tensor([self._send(step) or bool(step.finish_reason)], device=ids.device)

    def _allowed(self, width: int) -> Any:
        sampling = self._sampling
        allowed = torch.ones(width, dtype=torch.bool)
        if sampling.grammar:
            allowed &= _grammar_mask(sampling.grammar, width)
        if sampling.allowed_token_ids:
            allowed &= _only(sampling.allowed_token_ids, width)
        if sampling.bad_words:
            allowed &= ~_only(sampling.bad_words.banned_after(self._sampled), width)
        if len(self._sampled) < sampling.min_tokens:
            going_on = allowed & ~_only(sampling.stop_ids, width)
            allowed = going_on if going_on.any() else allowed  # A grammar may be at its end.
        if not allowed.any():
            raise InvalidInput(
                "Together, the grammar, bad_words and allowed_token_ids leave no token to sample. "
                "Loosen one of them."
            )
        return allowed


def prompt_scores(logits: Any, ids: list[int], count: int) -> list[list[tuple[int, float]]]:
    """Each row of `logits` predicts the id after its own."""
    rows = zip(logits, ids[1:], strict=False)
    return [_scores(row.float().log_softmax(-1), token_id, count) for row, token_id in rows]


def _scores(logprobs: Any, token_id: int, count: int) -> list[tuple[int, float]]:
    best = logprobs.topk(count)
    own = (token_id, float(logprobs[token_id]))
    return [own, *zip(best.indices.tolist(), best.values.tolist(), strict=True)]


def _only(ids: Iterable[int], width: int) -> Any:
    mask = torch.zeros(width, dtype=torch.bool)
    mask[[token_id for token_id in ids if token_id < width]] = True
    return mask


def _grammar_mask(grammar: Matcher, width: int) -> Any:
    # The spare bytes are for added tokens that the model has no logits for.
    packed = torch.zeros(width // 8 + 1024, dtype=torch.uint8)
    grammar.fill_bitmask(packed.numpy())
    return ((packed[:, None] >> torch.arange(8, dtype=torch.uint8)) & 1).flatten()[:width].bool()
