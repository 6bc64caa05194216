"""Words that a reply must not say."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from tokenlane import stored
from tokenlane.errors import InvalidInput
from tokenlane.tokenizer.checks import check_list, check_text
from tokenlane.tokenizer.core import Core, encode_inside
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

MAX_WORDS = 1024
MAX_WORD_CHARS = 256


def bad_word_ids(tokenizer: Tokenizer, words: Iterable[str]) -> list[list[int]]:
    """The ids of each word, bare and after a space. No sequence is listed twice."""
    return BadWords(tokenizer, words).sequences


class BadWords:
    """The mask for a list of words. It never changes, so replies can share one."""

    def __init__(self, tokenizer: Tokenizer, words: Iterable[str]) -> None:
        words = check_list(words, "bad_words", "strings")
        if len(words) > MAX_WORDS:
            raise InvalidInput(
                f"There are {len(words)} bad words, and the limit is {MAX_WORDS}. Send fewer.",
                param="bad_words",
            )
        core = core_of(tokenizer)
        forms = [_forms(core, word, f"bad_words[{at}]") for at, word in enumerate(words)]
        self.words: tuple[str, ...] = tuple(words)
        unique = dict.fromkeys(tuple(ids) for each in forms for ids in each)
        self.sequences = [list(ids) for ids in unique]

    __reduce__ = stored.reduce

    def banned_after(self, sampled_ids: Sequence[int]) -> list[int]:
        """The ids that would complete a word, if they came next."""
        count = len(sampled_ids)
        banned: list[int] = []
        for length, last_ids in self._by_length.items():
            if length <= count:
                banned += last_ids.get(tuple(sampled_ids[count - length :]), ())
        return banned

    @cached_property
    def _by_length(self) -> dict[int, dict[tuple[int, ...], list[int]]]:
        """For each length of a word's start: the starts, and the ids that would end them."""
        by_length: dict[int, dict[tuple[int, ...], list[int]]] = {}
        for *start, last in sorted(self.sequences, key=len):
            by_length.setdefault(len(start), {}).setdefault(tuple(start), []).append(last)
        return by_length


def _forms(core: Core, word: str, name: str) -> list[list[int]]:
    try:
        check_text(word, name)
    except InvalidInput as error:
        raise InvalidInput(str(error), param="bad_words") from None
    if len(word) > MAX_WORD_CHARS:
        raise InvalidInput(
            f"{name} is over {MAX_WORD_CHARS} characters. Ban a part of it.", param="bad_words"
        )
    bare = word.lstrip(" ") or word
    if not (ids := core.encode(bare)):
        raise InvalidInput(
            f"{name} ({word!r:.40}) encodes to no token. Leave it out.", param="bad_words"
        )
    forms = [ids, core.encode(f" {bare}"), encode_inside(core, bare, "all")]
    return [form for form in forms if form]
