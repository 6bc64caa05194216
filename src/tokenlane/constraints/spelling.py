"""The ids of a text that stands inside a longer one."""

from tokenlane.tokenizer.backends import Match
from tokenlane.tokenizer.core import Core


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
