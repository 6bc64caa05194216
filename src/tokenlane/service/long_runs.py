"""The refusal of a huge text with no breaks.

Other texts are encoded a part at a time. This kind must be encoded whole, which takes about 70
bytes of memory for each character.
"""

from collections.abc import Iterable

from tokenlane.chat.message_cache import decode
from tokenlane.errors import InvalidInput

MAX_RUN_CHARS = 4 * 2**20
_BREAKS = ' \n,.:;"，。、'


def check_runs(text: str, param: str) -> None:
    start = 0
    while len(text) - start > MAX_RUN_CHARS:
        last_break = max(text.rfind(char, start, start + MAX_RUN_CHARS + 1) for char in _BREAKS)
        if last_break < 0:
            raise InvalidInput(
                f"{param} has over {MAX_RUN_CHARS:,} characters in a row with no space, line "
                "break or punctuation. Break that text up.",
                param=param,
            )
        start = last_break + 1


def check_runs_in_messages(messages: Iterable[bytes]) -> None:
    """Each message is JSON. An image is a long run too, but it is not encoded as text."""
    values = [decode(json, "messages") for json in messages if len(json) > MAX_RUN_CHARS]
    while values:
        match values.pop():
            case str(text):
                check_runs(text, "messages")
            case list(items):
                values += items
            case dict(fields) if fields.get("type") in (None, "text", "function"):
                values += fields.values()
