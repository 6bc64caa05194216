"""From places in one text to places in another, and to the ids that spell it."""

import re
from bisect import bisect_left, bisect_right
from difflib import SequenceMatcher
from itertools import accumulate, pairwise

from tokenlane.chat.masks.trace import MessageSpan
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.literals import common_start

_PIECE = re.compile(r"[^<>\[\]\n]+|.", re.DOTALL)


def moved(spans: list[MessageSpan], old: str, new: str) -> list[MessageSpan]:
    """The same spans in a text that differs here and there.

    Tags change what a template writes if it tests a whole text, as for being empty.
    """
    old_pieces = _PIECE.findall(old)
    new_pieces = _PIECE.findall(new)
    old_edges = list(accumulate(map(len, old_pieces), initial=0))
    new_edges = list(accumulate(map(len, new_pieces), initial=0))
    changes = SequenceMatcher(None, old_pieces, new_pieces).get_opcodes()
    # Where each stretch, changed or not, begins in both texts.
    old_starts = [*(old_edges[change[1]] for change in changes), len(old)]
    new_starts = [*(new_edges[change[3]] for change in changes), len(new)]

    def place(at: int) -> int:
        index = bisect_left(old_starts, at)
        if old_starts[index] == at:
            return new_starts[index]
        before = old[old_starts[index - 1] : old_starts[index]]
        after = new[new_starts[index - 1] : new_starts[index]]
        shared = len(common_start(before, after))
        offset = at - old_starts[index - 1]
        if offset > shared:
            offset = max(shared, len(after) - (len(before) - offset))
        return new_starts[index - 1] + offset

    return [MessageSpan(place(span.start), place(span.end), span.message) for span in spans]


def id_spans(core: Core, text: str, ids: list[int], spans: list[MessageSpan]) -> list[MessageSpan]:
    """For each span of characters, the ids that hold any of them. An empty span has none."""
    spans = [span for span in spans if span.start < span.end]
    starts = list(accumulate(map(core.vocabulary().sizes().__getitem__, ids), initial=0))
    is_ascii = text.isascii()
    if starts[-1] != len(text if is_ascii else text.encode()):
        return _by_offsets(core, text, ids, spans)
    return [
        MessageSpan(
            bisect_right(starts, span.start) - 1, bisect_left(starts, span.end), span.message
        )
        for span in (spans if is_ascii else _in_bytes(text, spans))
    ]


def _in_bytes(text: str, spans: list[MessageSpan]) -> list[MessageSpan]:
    places = sorted({0, *(span.start for span in spans), *(span.end for span in spans)})
    sizes = (len(text[start:end].encode()) for start, end in pairwise(places))
    byte_at = dict(zip(places, accumulate(sizes, initial=0), strict=True))
    return [MessageSpan(byte_at[span.start], byte_at[span.end], span.message) for span in spans]


def _by_offsets(
    core: Core, text: str, ids: list[int], spans: list[MessageSpan]
) -> list[MessageSpan]:
    """The slower way, for a pipeline that has added, dropped or changed characters."""
    offsets = core.offsets().spans(text, ids)
    starts = [start for start, _ in offsets]
    ends = [end for _, end in offsets]
    for index, token_id in enumerate(ids):
        # The whitespace that such a token strips is no reason to count the token in.
        if (token := core.added.get(token_id)) and token.rstrip:
            ends[index] = min(ends[index], starts[index] + len(token.content))
    return [
        MessageSpan(bisect_right(ends, span.start), bisect_left(starts, span.end), span.message)
        for span in spans
    ]
