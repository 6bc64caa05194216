"""A loaded tokenizer, as the rest of the package sees it. It trusts its arguments."""

from collections.abc import Iterator

from tokenlane.errors import LoadError
from tokenlane.model.load import Model
from tokenlane.model.pipeline import MAX_TOKEN_ID, steps
from tokenlane.once import Once
from tokenlane.tokenizer.backends import Match, Span, open_backend
from tokenlane.tokenizer.cuts import Cuts
from tokenlane.tokenizer.offsets import Offsets
from tokenlane.tokenizer.pairs import PairTemplate
from tokenlane.tokenizer.vocabulary import Vocabulary

# Backends hold the GIL while they build a list of ids, and tokenizers 0 needs 100 bytes of memory
# for each character. Longer texts are encoded in chunks of this size, so other threads get a turn.
CHUNK_CHARS = 128 * 1024
# How far past its vocabulary a model may sample, when its config does not say.
_USUAL_PADDING = 1024


class Core:
    def __init__(self, model: Model, backend_choice: str) -> None:
        self.info, self.pipeline = model
        self.backend_choice = backend_choice
        self.backend = open_backend(self.pipeline, backend_choice)
        self.added = {token.id: token for token in self.pipeline.added_tokens}
        self.added_ids = {token.content: token.id for token in self.pipeline.added_tokens}
        self._model_size = 1 + max(self.pipeline.vocab().values(), default=-1)
        self.vocab_size = max(self._model_size, 1 + max(self.added, default=-1))
        if not 0 < self.vocab_size <= MAX_TOKEN_ID:
            raise LoadError(
                f"{self.info.name} has a vocabulary of {self.vocab_size} ids, outside 1 to "
                f"{MAX_TOKEN_ID}. Download its files again."
            )
        # Ids from `vocab_size` up to this are padding. A model can sample them, but they have no
        # text.
        self.sampled_limit = max(self.info.logit_width or 0, self.vocab_size + _USUAL_PADDING)
        self.end_ids = frozenset(self.info.end_ids)
        self.vocabulary = Once(
            lambda: Vocabulary(self.pipeline, self.vocab_size, self.spelling, self.end_ids)
        )
        self.pair_template = Once(lambda: PairTemplate(self.pipeline))
        self.offsets = Once(lambda: Offsets(self.pipeline, self.backend))
        self._cuts = Once(lambda: Cuts(self.pipeline))
        self._longest_token = Once(self._most_chars_in_a_token)

    def spelling(self, token_id: int) -> str:
        """A token as the vocabulary writes it, such as "Ġthe". Empty for an unused id."""
        if token := self.added.get(token_id):
            return token.content
        return (self.backend.spelling(token_id) or "") if token_id < self._model_size else ""

    def is_in_model(self, token_id: int) -> bool:
        """Whether the model's own vocabulary may have this id, besides the added tokens."""
        return token_id < self._model_size

    def id_of(self, spelling: str) -> int | None:
        token_id = self.added_ids.get(spelling)
        return self.backend.id_of(spelling) if token_id is None else token_id

    def named_id(self, name: str) -> int | None:
        """The id of the token that the model's files give a name such as "pad_token"."""
        spelling = self.info.named_tokens.get(name)
        return None if spelling is None else self.id_of(spelling)

    def encode(self, text: str, match: Match = "all") -> list[int]:
        """The ids of a text alone, with no BOS or EOS."""
        if len(text) <= CHUNK_CHARS:
            return self.backend.encode(text, match)
        ids: list[int] = []
        for chunk in self._chunks(text, match, CHUNK_CHARS):
            ids += chunk
        return ids

    def encode_head(self, text: str, match: Match, count: int) -> list[int]:
        """The first `count` ids, reading no more of the text than it must."""
        ids: list[int] = []
        for chunk in self._chunks(text, match, _chars_for(count)):
            ids += chunk
            if len(ids) >= count:
                break
        return ids[:count]

    def encode_tail(self, text: str, match: Match, count: int) -> list[int]:
        """The last `count` ids, reading no more of the text than it must."""
        ids: list[int] = []
        end = len(text)
        size = _chars_for(count)
        while end and len(ids) < count:
            start = 0 if size >= end else self._cuts().find(text, end - size, end)
            if start is not None:
                ids = self._encode_between(text, match, start, end) + ids
                end = start
            size *= 2
        return ids[max(len(ids) - count, 0) :]

    def encode_with_offsets(self, text: str, match: Match) -> tuple[list[int], list[Span]]:
        if found := self.backend.encode_with_offsets(text, match):
            return found
        ids = self.encode(text, match)
        return ids, self.offsets().spans(text, ids)

    def fewest_ids(self, chars: int, enough: int) -> int:
        """A lower bound on the number of ids in a text of `chars` characters.

        Working it out is slow the first time, so it is 0 for a text that is too short to have
        clearly more than `enough` ids.
        """
        longest = self._longest_token() if chars > 8 * enough else 0
        return chars // longest if longest else 0

    def _most_chars_in_a_token(self) -> int:
        """0 if there is no bound, as when a pipeline drops or fuses characters."""
        normalizers = {step["type"] for step in steps(self.pipeline.normalizer)}
        splits = {step["type"] for step in steps(self.pipeline.pre_tokenizer)}
        has_bytes = "ByteLevel" in splits or self.id_of("<0x00>") is not None
        strips = any(token.lstrip or token.rstrip for token in self.added.values())
        if strips or not has_bytes or not normalizers <= {"NFC", "Prepend", "Replace"}:
            return 0
        if not splits <= {"ByteLevel", "Split", "Digits", "Punctuation", "Metaspace"}:
            return 0
        # NFC can compose three characters into two bytes.
        return max(map(len, self.vocabulary().bytes)) * (2 if "NFC" in normalizers else 1)

    def _chunks(self, text: str, match: Match, size: int) -> Iterator[list[int]]:
        start = 0
        while start < len(text):
            cut = None
            if start + size < len(text):
                cut = self._cuts().find(text, start + size, len(text))
            yield self._encode_between(text, match, start, cut or len(text))
            start = cut or len(text)

    def _encode_between(self, text: str, match: Match, start: int, end: int) -> list[int]:
        encode = self.backend.encode
        if start == 0:
            return encode(text[:end], match)
        # A pipeline may add a space at the start of a text. So the letter before the cut is encoded
        # too, to take that space, and its ids are then left out.
        skipped = len(encode(text[start - 1], match))
        return encode(text[start - 1 : end], match)[skipped:]


def _chars_for(count: int) -> int:
    """Usually enough text for `count` tokens."""
    return min(6 * count + 64, CHUNK_CHARS)


def encode_inside(core: Core, text: str, match: Match) -> list[int] | None:
    """Ids with exactly the bytes of `text`, if there are such.

    A plain encode is not always those: SentencePiece puts a space before a text. Encoding it
    after a throwaway character avoids that.
    """
    table, wanted = core.vocabulary().bytes, text.encode()
    for lead in ("", "\n", "("):
        ids = core.encode(lead + text, match)[len(core.encode(lead, match)) :]
        if b"".join([table[token_id] for token_id in ids]) == wanted:
            return ids
    return None
