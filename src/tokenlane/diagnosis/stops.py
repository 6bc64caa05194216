"""Whether the EOS that a model's files declare is what ends its turns.

tokenlane also stops where the template ends a turn. Other programs have only the declarations.
"""

from typing import NamedTuple

from tokenlane.chat.renderer import Renderer
from tokenlane.diagnosis.chats import (
    ASKED,
    NEXT,
    REPLY,
    RESULT,
    THOUGHT,
    VALUE,
    WITH_TOOLS,
    after,
    between,
    call,
    reply,
    result,
    user,
)
from tokenlane.diagnosis.findings import Finding, quote, quote_tokens
from tokenlane.model.info import end_ids
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

_TOPIC = "end of turn"


class Declaration(NamedTuple):
    place: str
    ids: frozenset[int]


def declaration(tokenizer: Tokenizer) -> Declaration:
    """The ids that a program stops at if it reads just one place, as transformers does."""
    core = core_of(tokenizer)
    info = core.info
    if stated := end_ids(info.config, info.generation_config):
        has_own_file = info.generation_config.get("eos_token_id") is not None
        file = "generation_config.json" if has_own_file else "config.json"
        return Declaration(f"eos_token_id in {file}", frozenset(stated))
    # A GGUF file has three such keys, and no tokenizer_config.json.
    names = ["eos_token"] if info.tokenizer_config else ["eos_token", "eot_token", "eom_token"]
    ids = [core.named_id(name) for name in names]
    # The loader of a bare vocabulary lists the ends that its makers' code has.
    further = info.tokenizer_config.get("end_tokens")
    if isinstance(further, list):
        ids += [core.id_of(str(token)) for token in further]
    place = "eos_token in tokenizer_config.json"
    if not info.tokenizer_config:
        place = "the EOS (eos_token, or a GGUF's tokenizer.ggml.eos_token_id)"
    return Declaration(place, frozenset(token_id for token_id in ids if token_id is not None))


def end_of_turn(renderer: Renderer) -> str:
    """What follows a reply. Where no token closes the last one, that is the next turn's start."""
    answered = ASKED.then(reply())
    closing = after(answered.text(renderer, for_reply=False), REPLY)
    leading_on = between(answered.then(user(NEXT)).text(renderer), REPLY, NEXT)
    if not closing.strip():
        return leading_on
    # Some templates close only the reply's text, and leave the rest to the next turn.
    if closing.lstrip().startswith("</") and not _added_tokens(renderer.tokenizer, closing):
        return leading_on
    return closing


def stops_in(text: str, tokenizer: Tokenizer, stops: frozenset[int]) -> frozenset[int]:
    return stops.intersection(tokenizer.encode(text, add_special_tokens=False))


def check_end_of_turn(renderer: Renderer) -> Finding:
    tokenizer = renderer.tokenizer
    place, stops = declaration(tokenizer)
    declared = f"{place} names {quote_tokens(tokenizer, sorted(stops))}"
    ending = end_of_turn(renderer)
    reasoned = ASKED.then(reply(reasoning=THOUGHT)).text(renderer, for_reply=False)
    after_reasoning = between(reasoned, THOUGHT, REPLY)
    if after_reasoning.strip() and ending.strip() and after_reasoning.startswith(ending):
        text = f"Not checked: {quote(ending)} also ends reasoning, so the template shows no EOS."
        return Finding("ok", _TOPIC, text)

    found = stops_in(ending, tokenizer, stops)
    if not found:
        text = (
            f"The template ends a reply with {quote(ending)}, but {declared}. "
            "A program that stops only at the EOS runs on past the end of the turn."
        )
        return Finding("problem", _TOPIC, text, _fix(tokenizer, ending, place))

    if early := stops_in(after_reasoning, tokenizer, stops):
        text = (
            f"The template writes {quote(after_reasoning)} between reasoning and the answer, and "
            f"{declared}. So a reply stops before its answer."
        )
        fix = f"Take {quote_tokens(tokenizer, early)} out of {place}."
        return Finding("problem", _TOPIC, text, fix)

    # Files with a single EOS leave the end of a call to a program's parser. A list must have it.
    after_call = between(WITH_TOOLS.then(call(), result()).text(renderer), VALUE, RESULT)
    lists_ends = len(stops) > 1 and place.startswith("eos_token_id")
    if lists_ends and after_call and not stops_in(after_call, tokenizer, stops):
        text = (
            f"The template goes from a call to its result with {quote(after_call)}, but "
            f"{declared}. A program that stops only at those lets the model make up the result."
        )
        return Finding("problem", _TOPIC, text, f"Add the token that ends a call to {place}.")
    return Finding("ok", _TOPIC, f"A reply ends with the EOS {quote_tokens(tokenizer, found)}.")


def _added_tokens(tokenizer: Tokenizer, text: str) -> list[int]:
    added = core_of(tokenizer).added
    ids = tokenizer.encode(text, add_special_tokens=False)
    return [token_id for token_id in ids if token_id in added and tokenizer.token(token_id).strip()]


def _fix(tokenizer: Tokenizer, ending: str, place: str) -> str:
    otherwise = "Or have the template write the EOS after each reply."
    if tokens := _added_tokens(tokenizer, ending):
        token = quote_tokens(tokenizer, tokens[:1])
        return f"If {token} ends a turn, put it in {place}. {otherwise}"
    return f"Make what ends a turn a special token, and put it in {place}. {otherwise}"
