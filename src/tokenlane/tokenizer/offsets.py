"""Character spans for a backend that has none: the tokens are laid along the normalized text."""

import re
import string
import unicodedata
from collections.abc import Callable

from tokenlane.errors import InvalidInput
from tokenlane.model.byte_level import ALPHABET, bytes_of
from tokenlane.model.components import SPACE
from tokenlane.model.pipeline import AddedToken, Component, Pipeline, steps
from tokenlane.tokenizer.backends import Backend, Span
from tokenlane.tokenizer.checks import WHITESPACE
from tokenlane.tokenizer.normalized import Normalized, Normalizer
from tokenlane.tokenizer.vocabulary import BYTE_TOKEN, prepend_scheme

_SPACES = re.compile(b"(?:%b)*" % b"|".join(re.escape(space.encode()) for space in WHITESPACE))
_DROP_SPACES = {"WhitespaceSplit", "Whitespace", "BertPreTokenizer"}


class Offsets:
    """What one pipeline does to a text, as far as spans depend on it."""

    def __init__(self, pipeline: Pipeline, backend: Backend) -> None:
        self._pipeline = pipeline
        self._backend = backend
        self._normalizer = Normalizer(pipeline)
        self._added = {token.id: token for token in pipeline.added_tokens}
        self._settings = settings = pipeline.settings()
        self._steps = {
            step["type"] for step in (*steps(pipeline.normalizer), *steps(pipeline.pre_tokenizer))
        }
        self._is_byte_level = "ByteLevel" in self._steps
        self._drops_spaces = not self._steps.isdisjoint(_DROP_SPACES)
        self._unknown_id = settings.unk_id
        if settings.unk_token is not None:
            self._unknown_id = backend.id_of(settings.unk_token)
        self._drops_words = settings.type == "WordLevel" or bool(settings.max_input_chars_per_word)
        self._renames_spaces = "Metaspace" in self._steps or any(
            step.get("content") == SPACE for step in steps(pipeline.normalizer)
        )
        # A byte that has no token vanishes, and its neighbours may then share a token.
        self._lost_bytes = b""
        if self._is_byte_level and self._unknown_id is None:
            self._lost_bytes = bytes(i for i in range(256) if backend.id_of(ALPHABET[i]) is None)

    def spans(self, text: str, ids: list[int]) -> list[Span]:
        used = [self._added[token_id] for token_id in self._added.keys() & ids]
        verbatim = [token.content for token in used if not token.normalized]
        normalized = self._normalizer.normalize(self._plain(text), map(self._plain, verbatim))
        pieces = {token_id: self._piece(token_id) for token_id in set(ids)}
        spans = self._lay(normalized.without(self._lost_bytes), ids, pieces)
        for step in steps(self._pipeline.post_processor):
            if not step.get("trim_offsets"):
                continue
            for index, (token_id, span) in enumerate(zip(ids, spans, strict=True)):
                if token_id in self._added:
                    spans[index] = _trim(step, span, text[span[0] : span[1]], WHITESPACE)
                else:
                    spans[index] = _trim(step, span, pieces[token_id].decode("latin-1"), " ")
        return spans

    def _lay(self, text: Normalized, ids: list[int], pieces: dict[int, bytes]) -> list[Span]:
        data, char_at = text
        spans: list[Span] = []
        # The byte at which the next token starts.
        at = 0
        # Whether that token is the first of the text, or the first after an added token.
        opens_gap = True
        for index, token_id in enumerate(ids):
            piece = pieces[token_id]
            token = self._added.get(token_id)
            word = _after_spaces(data, at)
            if token_id == self._unknown_id and not data.startswith(piece, word):
                following = pieces[ids[index + 1]] if index + 1 < len(ids) else b""
                start = word if self._drops_spaces else at
                at = self._end_of_unknown(data, start, following)
                token = None
            elif token:
                start, at = _place_added(data, at, token, piece)
            else:
                if self._drops_spaces or (opens_gap and self._gains_space(data, at)):
                    piece = piece.removeprefix(b" ")
                start, at = _place(data, word if self._drops_spaces else at, piece)
            if start < 0:
                raise InvalidInput(
                    "This tokenizer's normalizer rewrites whole phrases, and tokenizers 1.x keeps "
                    "no offsets. Install the older line: pip install 'tokenizers<1'.",
                    param="text",
                )
            # A space that the pipeline added, alone in its token, takes the span of what follows.
            last = char_at[max(at - 1, start)]
            spans.append((char_at[start], min(last + 1, char_at[-1])))
            opens_gap = token is not None
        return spans

    def _plain(self, text: str) -> str:
        """A vocabulary that writes a space as U+2581 cannot tell the two apart."""
        return text.replace(SPACE, " ") if self._renames_spaces else text

    def _piece(self, token_id: int) -> bytes:
        """The bytes of normalized text that a token stands for."""
        if token := self._added.get(token_id):
            content = self._plain(token.content)
            return self._normalizer.normalize(content, [] if token.normalized else [content]).data
        spelling = self._backend.spelling(token_id) or ""
        if self._settings.byte_fallback and (byte := BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        bare = spelling.removeprefix(self._settings.continuing_subword_prefix or "")
        bare = bare.removesuffix(self._settings.end_of_word_suffix or "") or spelling
        return bytes_of(bare) if self._is_byte_level else self._plain(bare).encode()

    def _gains_space(self, data: bytes, at: int) -> bool:
        """Whether the pipeline puts a space before the text that starts at a byte."""
        if "Prepend" in self._steps:
            return True
        for step in steps(self._pipeline.pre_tokenizer):
            scheme = prepend_scheme(step) if step["type"] in ("Metaspace", "ByteLevel") else "never"
            if scheme == "always" or (scheme == "first" and at == 0):
                return not data.startswith(b" ", at)
        return False

    def _end_of_unknown(self, data: bytes, start: int, following: bytes) -> int:
        """Where the text ends that became one unknown token. `following` is the next token's."""
        first = _char(data, start)
        if self._drops_words:
            # WordPiece gives up on a whole word.
            if self._ends_words(first):
                return start + len(first.encode())
            return _run(
                data,
                start,
                lambda char, at: (
                    not (self._ends_words(char) or self._opens_added(data, at, following))
                ),
            )
        # The others give up on a run of characters that the vocabulary lacks.
        if self._settings.type == "BPE" and not self._settings.fuse_unk:
            return start + len(first.encode())
        return _run(
            data,
            start,
            lambda char, at: char != " " and not (following and data.startswith(following, at)),
        )

    def _opens_added(self, data: bytes, at: int, piece: bytes) -> bool:
        return data.startswith(piece, at) and any(
            piece == token.content.encode() for token in self._added.values()
        )

    def _ends_words(self, char: str) -> bool:
        is_punctuation = char in string.punctuation or unicodedata.category(char)[0] == "P"
        return char in WHITESPACE or (is_punctuation and "WhitespaceSplit" not in self._steps)


def _place(data: bytes, at: int, piece: bytes) -> tuple[int, int]:
    """Where a token starts and ends. The start is -1 if the rest of the text lacks it."""
    if data.startswith(piece, at):
        return at, at + len(piece)
    # The pipeline has dropped something here, such as a run of spaces or a byte without a token.
    word = piece.lstrip(b" ")
    found = data.find(word, _after_spaces(data, at))
    has_space = word != piece and found > at
    return found - has_space, found + len(word)


def _place_added(data: bytes, at: int, token: AddedToken, piece: bytes) -> tuple[int, int]:
    """The spaces that an added token strips belong to its span."""
    start, end = _place(data, at, piece)
    if token.lstrip and start >= 0:
        start = at
    return start, _after_spaces(data, end) if token.rstrip else end


def _run(data: bytes, start: int, goes_on: Callable[[str, int], bool]) -> int:
    """The end of a run of at least one character."""
    at = start + len(_char(data, start).encode())
    while (char := _char(data, at)) and goes_on(char, at):
        at += len(char.encode())
    return at


def _char(data: bytes, at: int) -> str:
    return data[at : at + 4].decode(errors="ignore")[:1]


def _after_spaces(data: bytes, at: int) -> int:
    match = _SPACES.match(data, at)
    return match.end() if match else at


def _trim(post_processor: Component, span: Span, piece: str, blanks: str) -> Span:
    """The span without the blanks at either end of its token."""
    start, end = span
    leading = len(piece) - len(piece.lstrip(blanks))
    trailing = len(piece) - len(piece.rstrip(blanks))
    if not (start == 0 and leading == 1 and post_processor.get("add_prefix_space")):
        start = min(start + leading, end)
    if end >= trailing:
        end = max(end - trailing, start)
    return start, end
