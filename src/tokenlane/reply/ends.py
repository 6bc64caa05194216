"""The ids that end a reply."""

from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.tokenizer.core import Core


def reply_end_ids(core: Core, reply_format: ReplyFormat | None) -> frozenset[int]:
    """The model's end ids, and those of the format's `ends` that this vocabulary has."""
    ends = reply_format.ends if reply_format else ()
    return core.end_ids.union(core.added_ids[end] for end in ends if end in core.added_ids)
