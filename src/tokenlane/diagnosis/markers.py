"""Whether a template's markers become the tokens that it means: each a single one, and one BOS."""

import re
from itertools import pairwise

from tokenlane.chat.learning.markup import MARKER, are_a_pair, before_reasoning
from tokenlane.chat.renderer import Renderer, chat_format_of
from tokenlane.diagnosis.chats import (
    ASKED,
    INSTRUCTED,
    NEXT,
    QUESTION,
    REPLY,
    SYSTEM,
    THOUGHT,
    WITH_TOOLS,
    after,
    between,
    call,
    reply,
    result,
    user,
)
from tokenlane.diagnosis.findings import Finding, quote, quote_tokens
from tokenlane.tokenizer.literals import any_of
from tokenlane.tokenizer.tokenizer import Tokenizer, core_of

_DIALOGUE = INSTRUCTED.then(reply(), user(NEXT))
_CHATS = (
    ASKED,
    _DIALOGUE,
    ASKED.then(reply(reasoning=THOUGHT)),
)
# Only tokens are spelled with bars, as <|end|> is.
_BARRED = re.compile(r"<[|｜][\w▁:/-]+[|｜]?>|<[\w▁:/-]+[|｜]>|\[\|\w+\|\]")
_HALF_BARRED = re.compile(r"<[|｜]\w+|\w+[|｜]>")
_BRACKETED = re.compile(r"\[/?[A-Z][A-Z_]+\]")
# The spellings of tokens that only a vocabulary for chat has.
_FOR_CHAT = re.compile(r"im_(start|end)|header|turn|eot|user|assistant|INST\]|TOOL_", re.IGNORECASE)
_ROLE = re.compile(r"system|user|human|assistant|bot|tool\W|INST|SYS", re.IGNORECASE)
_MOST_MARKERS = 6
_MOST_FRAME_WORDS = 5


def check_markers(renderer: Renderer) -> Finding:
    tokenizer = renderer.tokenizer
    lacking = _lacking(renderer)
    if not lacking:
        return Finding("ok", "markers", "The vocabulary has the markers that must be tokens.")
    names = ", ".join(map(quote, lacking[:_MOST_MARKERS]))
    pieces = quote_tokens(tokenizer, tokenizer.encode(lacking[0], add_special_tokens=False))
    return Finding(
        "problem",
        "markers",
        f"The vocabulary lacks markers that the template writes: {names}. "
        f"{quote(lacking[0])} splits into {pieces}.",
        "Use the template that was made for this vocabulary, or correct the spelling. If the "
        "markers are new, add them as special tokens and train their embeddings.",
    )


def _lacking(renderer: Renderer) -> list[str]:
    """Other tags, such as <tool_call>, are plain text in many sound models."""
    tokenizer = renderer.tokenizer
    written = "\0".join(_texts(renderer))
    ids = set(tokenizer.encode(written, add_special_tokens=False))
    tokens = {text for text, token_id in core_of(tokenizer).added_ids.items() if token_id in ids}
    tokens = set(filter(str.strip, tokens))
    a_token = re.compile(any_of(tokens))
    plain = a_token.sub("\0 ", written)

    frames = _turn_frames(renderer)
    turn_tokens = set(a_token.findall(frames))
    lacking = _turn_markers(a_token.sub("\0 ", frames), plain) + _BARRED.findall(plain)
    if any(map(_BRACKETED.fullmatch, turn_tokens)):
        lacking += _BRACKETED.findall(plain)
    for tag in MARKER.findall(plain):
        if any(_are_two_sides(tag, token) for token in tokens):
            lacking.append(tag)
    if _has_plain_roles(tokenizer, turn_tokens):
        lacking = [marker for marker in lacking if not _ROLE.search(marker)]
    split = [text for text in dict.fromkeys(lacking) if "\0" not in text]
    return [text for text in split if tokenizer.count(text) > 1]


def _texts(renderer: Renderer) -> list[str]:
    chats = [*_CHATS, WITH_TOOLS]
    # Where the template writes no calls, their markers would be tokenlane's own.
    if not chat_format_of(renderer, None, has_tools=True).traits.call_notation:
        chats.append(WITH_TOOLS.then(call(), result(), reply()))
    return [chat.text(renderer, for_reply) for chat in chats for for_reply in (True, False)]


def _turn_frames(renderer: Renderer) -> str:
    """What a template writes between the words of plain messages, reasoning aside."""
    text = _DIALOGUE.text(renderer) or ASKED.then(reply(), user(NEXT)).text(renderer)
    after_system = between(text, SYSTEM, QUESTION)
    frames = [
        re.split(rf"\s|{SYSTEM}|{QUESTION}", text)[0],
        # More than a few words there are instructions, which may speak of any tag.
        after_system if len(after_system.split()) <= _MOST_FRAME_WORDS else "",
        before_reasoning(between(text, QUESTION, REPLY)),
        between(text, REPLY, NEXT),
        before_reasoning(after(text, NEXT)),
    ]
    return "\0 ".join(frames)


def _turn_markers(frames: str, written: str) -> list[str]:
    """Tags in pairs, such as <answer> and </answer>, wrap a text and may be text themselves."""
    markers = []
    for marker in MARKER.findall(frames):
        is_wrapper = marker.startswith("</") or f"</{marker[1:]}" in written
        if " " not in marker and not is_wrapper:
            markers.append(marker)
    return markers + _HALF_BARRED.findall(MARKER.sub(" ", frames))


def _are_two_sides(first: str, second: str) -> bool:
    return are_a_pair(first, second) and first.replace("/", "") == second.replace("/", "")


def _has_plain_roles(tokenizer: Tokenizer, turn_tokens: set[str]) -> bool:
    """Whether the model has no tokens for chat at all, as Llama 2 and Zephyr have none.

    Such a model learnt its roles as text, and ends a turn with the EOS.
    """
    core = core_of(tokenizer)
    bos = core.info.named_tokens.get("bos_token")
    eos = core.info.named_tokens.get("eos_token")
    if eos not in turn_tokens or not turn_tokens <= {bos, eos}:
        return False
    return not any(map(_FOR_CHAT.search, core.added_ids))


def check_bos(renderer: Renderer) -> Finding:
    """A template's BOS beside add_bos_token is no fault: a prompt is encoded without additions."""
    tokenizer = renderer.tokenizer
    added = list(core_of(tokenizer).pipeline.prefix_ids)
    if _doubled_bos(tokenizer, added):
        text = f"The tokenizer doubles the BOS: it puts {quote_tokens(tokenizer, added)} first."
        return Finding("problem", "BOS", text, "Keep one in the post_processor of tokenizer.json.")
    for text in _texts(renderer):
        ids = tokenizer.encode(text, add_special_tokens=False)
        if doubled := _doubled_bos(tokenizer, ids):
            return Finding(
                "problem",
                "BOS",
                f"The template doubles the BOS: a prompt has {quote_tokens(tokenizer, doubled)}.",
                "Write it once. Look for bos_token beside the same token spelled out.",
            )
    return Finding("ok", "BOS", "No prompt has it twice in a row.")


def _doubled_bos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """The two ids, if they follow each other with at most whitespace between them."""
    core = core_of(tokenizer)
    ids = [token_id for token_id in ids if tokenizer.token(token_id).strip("▁ĠĊ \n")]
    for index, (first, second) in enumerate(pairwise(ids)):
        # Whatever token opens every prompt is a BOS, even if the files give it no such name.
        opens = index == 0 and first in core.added
        is_bos = first == tokenizer.bos_token_id != tokenizer.eos_token_id
        if first == second and (opens or is_bos):
            return [first, second]
    return []
