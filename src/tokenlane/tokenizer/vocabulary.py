"""The bytes of every token. All decoding reads this one table, on every backend."""

import re
from collections.abc import Callable, Iterable, Sequence

from tokenlane.errors import LoadError
from tokenlane.model.byte_level import bytes_of
from tokenlane.model.pipeline import Component, Pipeline, steps
from tokenlane.once import Once

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_WORDPIECE_CLEANUP = (".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re")

# Gives a token's bytes, from its spelling and whether it is the first token of the text.
_Rule = Callable[[str, bool], bytes]


class Vocabulary:
    """`bytes` is indexed by token id. An id that the model's files skip has empty bytes."""

    def __init__(
        self, pipeline: Pipeline, size: int, spelling: Callable[[int], str], end_ids: Iterable[int]
    ) -> None:
        self._rule = rule = _decoding_rule(list(steps(pipeline.decoder)))
        self._spelling = spelling
        self._marker_ids = {*end_ids, *(token.id for token in pipeline.added_tokens)}
        self.special_ids = frozenset(token.id for token in pipeline.added_tokens if token.special)
        # Whether the first token of a text reads differently, as when it loses a space.
        self.has_opening_rule = rule is not _byte_level
        self.bytes = [rule(spelling(i), False) if spelling(i) else b"" for i in range(size)]
        if rule is _byte_level:
            for token in pipeline.added_tokens:
                self.bytes[token.id] = token.content.encode()
        # A stream's short cut: each token's text. It is None for a token that needs a closer look,
        # which is an added token, an end token, or one that holds part of a character.
        self.texts: Once[list[str | None]] = Once(self._whole_texts)
        self.sizes: Once[list[int]] = Once(lambda: list(map(len, self.bytes)))

    def opening_bytes(self, token_id: int) -> bytes:
        if self.has_opening_rule and self.bytes[token_id]:
            return self._rule(self._spelling(token_id), True)
        return self.bytes[token_id]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        if skip_special_tokens and not self.special_ids.isdisjoint(ids):
            ids = [i for i in ids if i not in self.special_ids]
        table = self.bytes
        parts = [table[i] for i in ids]
        for index, part in enumerate(parts):
            if part:
                parts[index] = self.opening_bytes(ids[index])
                break
        return b"".join(parts).decode(errors="replace")

    def _whole_texts(self) -> list[str | None]:
        texts: list[str | None] = [data.decode(errors="replace") for data in self.bytes]
        for token_id, text in enumerate(texts):
            if not text or "\ufffd" in text or token_id in self._marker_ids:
                texts[token_id] = None
        return texts


def _decoding_rule(decoders: list[Component]) -> _Rule:
    kinds = [step["type"] for step in decoders]
    if not kinds:
        return lambda spelling, opens: (spelling if opens else f" {spelling}").encode()
    if kinds == ["ByteLevel"]:
        return _byte_level
    if kinds == ["WordPiece"]:
        return _wordpiece_rule(decoders[0])
    if all(map(_is_sentencepiece_step, decoders)):
        return _sentencepiece_rule(decoders)
    raise LoadError(
        f"This tokenizer's decoder ({', '.join(kinds)}) does not give each token bytes of its "
        "own, so tokenlane can encode with it but not decode. Decode with transformers."
    )


def _byte_level(spelling: str, opens: bool) -> bytes:
    return bytes_of(spelling)


def _wordpiece_rule(decoder: Component) -> _Rule:
    prefix = decoder.get("prefix", "##")
    glued = _WORDPIECE_CLEANUP if decoder.get("cleanup", True) else ()

    def rule(spelling: str, opens: bool) -> bytes:
        if opens or spelling.startswith(glued):
            return spelling.encode()
        if spelling.startswith(prefix):
            return spelling.removeprefix(prefix).encode()
        return f" {spelling}".encode()

    return rule


def _is_sentencepiece_step(step: Component) -> bool:
    if step["type"] == "Replace":
        return "String" in step["pattern"]
    if step["type"] == "Strip":
        return bool(step["start"] <= 1 and step["stop"] == 0)
    return step["type"] in ("Metaspace", "ByteFallback", "Fuse")


def _sentencepiece_rule(decoders: Iterable[Component]) -> _Rule:
    def rule(spelling: str, opens: bool) -> bytes:
        data = spelling.encode()
        fused = False
        for step in decoders:
            match step["type"]:
                case "Replace":
                    data = data.replace(
                        step["pattern"]["String"].encode(), step["content"].encode()
                    )
                case "Metaspace":
                    space = b"" if opens and prepend_scheme(step) != "never" else b" "
                    data = data.replace(step["replacement"].encode(), space)
                case "ByteFallback" if byte := BYTE_TOKEN.fullmatch(spelling):
                    data = bytes.fromhex(byte[1])
                case "Fuse":
                    fused = True
                case "Strip" if step["start"] and (opens or not fused):
                    data = data.removeprefix(step["content"].encode())
        return data

    return rule


def prepend_scheme(metaspace: Component) -> str:
    """Older files say `add_prefix_space` instead."""
    if metaspace.get("add_prefix_space") is False:
        return "never"
    return str(metaspace.get("prepend_scheme", "always"))
