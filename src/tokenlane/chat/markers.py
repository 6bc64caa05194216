"""Which added tokens are control tokens for one template."""

import re
from dataclasses import dataclass

from tokenlane.chat.templates.probe import NEXT, REPLY, USER, Traits
from tokenlane.chat.templates.template import Template
from tokenlane.formats import ReplyFormat
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.literals import any_of

# Markers that prompts teach with, when the reply format is not known.
_TEACHABLE = re.compile(r"think|thought|tool.?call", re.IGNORECASE)
_THINKS = re.compile(r"think|thought|channel", re.IGNORECASE)
# Some models have added tokens for line breaks, indents or plain words. Those are not structure.
_LOOKS_LIKE_MARKUP = re.compile(r"(?=.*[^\w\s▁])(?=.*\w).{3,}", re.DOTALL)


@dataclass(frozen=True)
class Markers:
    # A caller's text never produces these.
    control: frozenset[str]
    # Except these, in system and assistant text: reasoning and tool-call markers.
    teachable: frozenset[str]
    # What closes an assistant's turn in the history, if a token does.
    closing: frozenset[str]
    # False where only the next turn's opener ends a reply.
    closes_replies: bool


def find_markers(
    core: Core, template: Template, traits: Traits, reply_format: ReplyFormat | None
) -> Markers:
    added = re.compile(any_of(core.added_ids))
    of_format = set(added.findall("\0".join(reply_format.markers))) if reply_format else set()
    used = set(added.findall("\0".join([*template.literals, traits.written]))) | of_format
    control = {token.content for token in core.added.values() if token.special}
    control |= {marker for marker in used if _LOOKS_LIKE_MARKUP.fullmatch(marker)}
    control |= {marker for marker in of_format if marker.startswith("<")}

    _, _, after_user = traits.dialogue.partition(USER)
    before_reply, _, after_reply = after_user.partition(REPLY)
    of_turns = {core.spelling(token_id) for token_id in core.end_ids}
    between = added.findall(after_reply.partition(NEXT)[0])
    of_turns.update(between)
    of_turns.update(m for m in added.findall(before_reply) if not _THINKS.search(m))
    teachable = of_format | set(filter(_TEACHABLE.search, control))
    return Markers(
        control=frozenset(control),
        teachable=frozenset((teachable & control) - of_turns),
        closing=frozenset(between[:1]),
        closes_replies=bool(added.search(traits.finished.partition(REPLY)[2])),
    )
