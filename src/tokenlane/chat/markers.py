"""Which added tokens are control tokens for one template.

A control token is a special token, or another added token that the template or the reply format
uses as markup. The guard, the page and the command line all follow this one rule.
"""

import re
from dataclasses import dataclass

from tokenlane.chat.templates.probe import NEXT, REPLY, USER, Traits
from tokenlane.chat.templates.template import Template
from tokenlane.formats import ReplyFormat
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.literals import any_of

# Prompts show the model how to use markers like these, even where the reply format is not known.
_TEACHABLE = re.compile(r"think|thought|tool.?call", re.IGNORECASE)
_THINKS = re.compile(r"think|thought|channel", re.IGNORECASE)
# Some models have added tokens for line breaks, indents or plain words. Those are not structure.
_LOOKS_LIKE_MARKUP = re.compile(r"(?=.*[^\w\s▁])(?=.*\w).{3,}", re.DOTALL)


@dataclass(frozen=True)
class Markers:
    # The control tokens, which a caller's text never produces.
    control: frozenset[str]
    # The exceptions: reasoning and tool-call markers keep their ids in system and assistant text.
    teachable: frozenset[str]
    # What closes an assistant's turn in the history, if a token does.
    closing: frozenset[str]
    # False where only the next turn's opener ends a reply.
    closes_replies: bool


def special_tokens(core: Core) -> frozenset[str]:
    return frozenset(token.content for token in core.added.values() if token.special)


def find_markers(
    core: Core, template: Template, traits: Traits, reply_format: ReplyFormat | None
) -> Markers:
    added = re.compile(any_of(core.added_ids))
    of_format = set(added.findall("\0".join(reply_format.markers))) if reply_format else set()
    used = set(added.findall("\0".join([*template.literals, traits.written]))) | of_format
    control = special_tokens(core)
    control |= {marker for marker in used if _LOOKS_LIKE_MARKUP.fullmatch(marker)}
    control |= {marker for marker in of_format if marker.startswith("<")}

    # The markers that open and close turns are those around the reply in a probed dialogue.
    _, _, after_user = traits.dialogue.partition(USER)
    before_reply, _, after_reply = after_user.partition(REPLY)
    of_turns = {core.spelling(token_id) for token_id in core.end_ids}
    between = added.findall(after_reply.partition(NEXT)[0])
    of_turns.update(between)
    of_turns.update(m for m in added.findall(before_reply) if not _THINKS.search(m))
    teachable = of_format | set(filter(_TEACHABLE.search, control))
    return Markers(
        control=control,
        teachable=frozenset((teachable & control) - of_turns),
        closing=frozenset(between[:1]),
        closes_replies=bool(added.search(traits.finished.partition(REPLY)[2])),
    )
