"""An engine's logprobs of ids, in OpenAI's two shapes."""

from itertools import accumulate

from tokenlane.server.derender_wire import GenerateChoice, Score
from tokenlane.server.wire import Object
from tokenlane.service.derender import Progress


def _token(score: Score, progress: Progress) -> str:
    return progress.token_bytes[score.token_id].decode(errors="replace")


def chat_logprobs(choice: GenerateChoice, progress: Progress) -> Object | None:
    def entry(score: Score) -> Object:
        data = list(progress.token_bytes[score.token_id])
        return {"token": _token(score, progress), "logprob": score.logprob, "bytes": data}

    content = [
        entry(scores) | {"top_logprobs": list(map(entry, scores.top_logprobs or ()))}
        for scores in choice.scores[: progress.taken]
    ]
    return {"content": content} if choice.logprobs else None


def text_logprobs(
    choice: GenerateChoice, progress: Progress, offset: int
) -> tuple[Object | None, int]:
    """The logprobs, and the offset at which the next token begins."""
    taken = choice.scores[: progress.taken]
    tokens = [_token(scores, progress) for scores in taken]
    *offsets, offset = accumulate(map(len, tokens), initial=offset)
    logprobs = {
        "text_offset": offsets,
        "token_logprobs": [scores.logprob for scores in taken],
        "tokens": tokens,
        "top_logprobs": [
            {_token(top, progress): top.logprob for top in scores.top_logprobs or ()}
            for scores in taken
        ],
    }
    return logprobs if choice.logprobs else None, offset
