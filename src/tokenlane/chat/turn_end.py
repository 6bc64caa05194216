"""The token with which a template ends an assistant's turn.

A model is trained to write it, whatever its configs name as EOS. So where they leave it out, it
joins the `ends` of the reply format, which every prompt carries to its readers and its engine.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from tokenlane.chat.encoding.guard import LOOKS_LIKE_MARKUP
from tokenlane.chat.learning.choose import own_format
from tokenlane.chat.learning.samples import REASONED, THOUGHT, Samples
from tokenlane.chat.templates.probe import NEXT, REPLY, USER, Traits, probe
from tokenlane.chat.templates.template import Template
from tokenlane.errors import InvalidInput
from tokenlane.reply.ends import reply_end_ids
from tokenlane.reply.formats.declared import declared_format
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.tokenizer.core import Core
from tokenlane.tokenizer.literals import any_of

# For each tokenizer, the token of each of its own templates, by the template's source.
_OWN_TURN_ENDS: WeakKeyDictionary[Core, dict[str, str | None]] = WeakKeyDictionary()


def find_turn_end(
    core: Core,
    template: Template,
    traits: Traits,
    variables: Mapping[str, Any],
    reply_format: ReplyFormat | None,
) -> str | None:
    """None if plain text ends a turn, or only tokens that also stand inside a reply."""
    candidates = _candidates(core, traits)
    if not candidates:
        return None
    if core.added_ids[candidates[0]] in reply_end_ids(core, reply_format):
        return candidates[0]
    inside = _inside_replies(Samples(template, variables, traits), reply_format)
    return next((token for token in candidates if token not in inside), None)


def own_turn_end(core: Core, has_tools: bool) -> str | None:
    """The token of a model's own template, for a prompt that was not rendered here."""
    templates = core.info.chat_templates
    source = (has_tools and templates.get("tool_use")) or templates.get("default", "")
    known = _OWN_TURN_ENDS.setdefault(core, {})
    if source not in known:
        variables = {"documents": None, **core.info.named_tokens}
        try:
            template = Template(source)
            traits = probe(template, variables)
        except InvalidInput:
            known[source] = None
        else:
            reply_format = own_format(core.info, has_tools).format
            known[source] = find_turn_end(core, template, traits, variables, reply_format)
    return known[source]


def ending_at(
    core: Core, reply_format: ReplyFormat | None, token: str | None
) -> ReplyFormat | None:
    """The format, with the token among its `ends` if nothing else makes a stop of it."""
    if token is None or core.added_ids[token] in reply_end_ids(core, reply_format):
        return reply_format
    if reply_format:
        return replace(reply_format, ends=(*reply_format.ends, token))
    # A plain format would hide that the model declares one which we cannot read.
    _, fault = declared_format(core.info.tokenizer_config)
    return None if fault else ReplyFormat("plain", ends=token)


def _candidates(core: Core, traits: Traits) -> list[str]:
    """The tokens that may end a turn, the likeliest first."""
    before_reply, _, after_reply = traits.dialogue.partition(USER)[2].partition(REPLY)
    before_turn = _tokens(core, before_reply)
    between_turns = _tokens(core, after_reply.partition(NEXT)[0])
    after_last_turn = _tokens(core, traits.finished.partition(REPLY)[2])
    # The first token after a user's words may close that turn. The others open the assistant's.
    openers = set(before_turn) - set(before_turn[:1])
    always = [token for token in between_turns if token in after_last_turn and token not in openers]
    # Of several, the earlier ones close only a part of the turn, as `<|END_RESPONSE|>` does.
    if always:
        return always[::-1]
    # Otherwise the last turn has an end of its own, or a turn lasts until the next one opens.
    at_the_end = [token for token in after_last_turn if token not in before_turn]
    return at_the_end[:1] or between_turns[:1]


def _tokens(core: Core, text: str) -> list[str]:
    """The added tokens of a text, in order, except those that are whitespace or plain words."""
    present = [token for token in core.added_ids if token in text]
    found = re.findall(any_of(present), text)
    return [token for token in found if _is_markup(core, token)]


def _is_markup(core: Core, token: str) -> bool:
    is_special = core.added[core.added_ids[token]].special and not token.isspace()
    return is_special or bool(LOOKS_LIKE_MARKUP.fullmatch(token))


def _inside_replies(samples: Samples, reply_format: ReplyFormat | None) -> str:
    """What the template writes between reasoning and an answer, and the format's markers."""
    texts = [samples.written(REASONED).partition(THOUGHT)[2].rpartition(REPLY)[0]]
    if reply_format:
        texts += [*reply_format.reasoning, *reply_format.markers]
    return "\0".join(texts)
