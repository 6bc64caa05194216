"""Prompts and replies for a server that has no tokenizer."""

from tokenlane.engines.engine import Sampling
from tokenlane.prompt import Prompt
from tokenlane.reply.stream import Reason
from tokenlane.service.prompts import Room
from tokenlane.service.service import needs_tokenizer
from tokenlane.tokenizer.checks import check_ids


def id_prompt(given: str | list[int], room: Room, limit: int) -> Prompt:
    if isinstance(given, str):
        raise needs_tokenizer("A prompt of text", "prompt")
    ids = check_ids(given, limit, "prompt")
    if (kept := room.kept) is not None:
        ids = ids[-kept:] if room.side == "left" else ids[:kept]
    room.check(len(ids), "prompt")
    return Prompt.from_ids(ids)


class IdReader:
    """Finds where a reply ends, and gives no text."""

    def __init__(self, sampling: Sampling, end_ids: list[int]) -> None:
        self._sampling, self._end_ids = sampling, end_ids
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.token_count = 0

    def push(self, ids: list[int]) -> str:
        for token_id in ids:
            self.token_count += 1
            if token_id in self._sampling.stop_ids and self.token_count > self._sampling.min_tokens:
                self.finish_reason = "stop"
                self.stop_reason = None if token_id in self._end_ids else token_id
                break
        return ""

    def finish(self, reason: Reason) -> str:
        self.finish_reason = self.finish_reason or reason
        return ""

    def token_bytes(self, token_id: int) -> bytes:
        """vLLM's name for a token without text."""
        return b"token_id:%d" % token_id
