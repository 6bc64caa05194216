"""Sampled ids to whole characters."""

from codecs import utf_8_decode
from collections.abc import Sequence

from tokenlane.tokenizer.checks import check_id
from tokenlane.tokenizer.core import Core


class TextDecoder:
    """One stream's place in the shared table of token bytes."""

    __slots__ = ("_skipped", "_vocabulary", "at_start", "borrowed", "pending")

    def __init__(self, core: Core, prompt_ids: Sequence[int], skip_special_tokens: bool) -> None:
        self._vocabulary = vocabulary = core.vocabulary()
        self._skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        tail = b""
        for index in range(len(prompt_ids) - 1, -1, -1):
            token_id = check_id(prompt_ids[index], core.sampled_limit, "prompt_ids", index)
            tail = self._bytes(token_id) + tail
            if len(tail) >= 3:
                break
        self.at_start = vocabulary.has_opening_rule and not tail
        # The prompt can end inside a character. Its last bytes wait here, so they finish it.
        self.pending = tail[utf_8_decode(tail, "replace", False)[1] :]
        self.borrowed = bool(self.pending)

    def push(self, token_id: int) -> str:
        data = self._bytes(token_id)
        if not data:
            return ""
        if self.at_start:
            data, self.at_start = self._vocabulary.opening_bytes(token_id), False
        if self.borrowed:
            self.borrowed = False
            if utf_8_decode(self.pending + data[:1], "replace", False)[0][:1] == "\ufffd" and (
                self.pending + data[:1] != "\ufffd".encode()
            ):
                self.pending = b""  # The prompt's broken character is not ours to report.
        data = self.pending + data
        text, used = utf_8_decode(data, "replace", False)
        self.pending = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD for a character that the output began and never finished."""
        pending, self.pending = self.pending, b""
        return "" if self.borrowed else pending.decode(errors="replace")

    def skips(self, token_id: int) -> bool:
        return token_id in self._skipped

    def _bytes(self, token_id: int) -> bytes:
        table = self._vocabulary.bytes
        return b"" if token_id >= len(table) or token_id in self._skipped else table[token_id]
