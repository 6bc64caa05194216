"""Whether the generation prompt is the header that the history has before a reply.

A model is trained on the history, so a prompt must lead to a place that a reply has there.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from tokenlane.chat.learning.markup import MARKER, are_a_pair, before_reasoning, shared_start
from tokenlane.chat.renderer import Renderer
from tokenlane.diagnosis.chats import (
    ASKED,
    INSTRUCTED,
    NEXT,
    QUESTION,
    REPLY,
    THOUGHT,
    VALUE,
    WITH_TOOLS,
    Chat,
    after,
    between,
    call,
    reasoning_settings,
    reply,
    result,
    user,
)
from tokenlane.diagnosis.findings import Finding, quote

_TOPIC = "header"
_ROLE = re.compile(r"assistant|model|bot", re.IGNORECASE)
_ANNOUNCEMENT = re.compile(rf"{MARKER.pattern}| \w+=|")
_MOST_HEADER_WORDS = 4
_FIX = "Under {% if add_generation_prompt %}, write the same header as before a reply."


def check_header(renderer: Renderer) -> Finding:
    for chat in _chats(renderer):
        word = chat.messages[-1]["content"]
        whole = chat.text(renderer)
        history = chat.then(reply(), user(NEXT)).text(renderer)
        if word not in whole or REPLY not in after(history, word):
            continue
        prompt = after(whole, word)
        header = between(history, word, REPLY)
        if _leads_to(prompt, header, renderer, chat):
            continue
        is_unchanged = whole == chat.text(renderer, for_reply=False)
        cause = "The generation prompt differs from the header in the history."
        if is_unchanged and header.startswith(prompt.rstrip()):
            cause = "The generation prompt is missing."
        text = (
            f"{cause} After the messages ({chat.describe()}) a prompt ends with {quote(prompt)}, "
            f"but a reply in the history comes after {quote(header)}."
        )
        return Finding("problem", _TOPIC, text, _FIX)
    return Finding("ok", _TOPIC, "A prompt ends where a reply begins in the history.")


def _chats(renderer: Renderer) -> Iterator[Chat]:
    """A template may write its generation prompt in a separate branch for each of these."""
    yield ASKED
    yield INSTRUCTED
    yield Chat([user("Qfirst"), reply("Qearlier"), user()])
    yield WITH_TOOLS
    yield WITH_TOOLS.then(call(), result())
    for variables in reasoning_settings(renderer):
        yield replace(ASKED, variables=variables)


def _leads_to(whole_prompt: str, whole_header: str, renderer: Renderer, chat: Chat) -> bool:
    """Either text may go on to open or close reasoning, which is by design."""
    prompt = _before_reasoning(whole_prompt, renderer)
    header = _before_reasoning(whole_header, renderer)
    prompt, header = _past_the_result(prompt, header)
    if not header.startswith(prompt):
        return _adds_a_turn(prompt, header)
    rest = header.removeprefix(prompt)
    if not rest.strip(" "):
        # A space belongs to the reply's first token.
        return True
    if not rest.strip():
        # Where a role's token is all that parts two turns, the model writes the rest of its line.
        return bool(MARKER.fullmatch(prompt)) and _is_closed_by_next_role(renderer)
    closing = after(chat.then(reply()).text(renderer, for_reply=False), REPLY)
    # The model itself may write what the history has beyond the prompt.
    return _frames_the_answer(rest, closing) or _chooses_a_kind(rest, renderer)


def _before_reasoning(text: str, renderer: Renderer) -> str:
    form = ASKED.prompt(renderer).reply_format
    if form and form.reasoning_markers:
        text = text.partition(form.reasoning_markers[0])[0]
    return before_reasoning(text)


def _past_the_result(prompt: str, header: str) -> tuple[str, str]:
    """Both texts without the tags that close a result, whose spacing is not a header's concern."""
    closers = re.compile(r"(?:\s*</\w+>)+\s*")
    of_prompt = closers.match(prompt)
    of_header = closers.match(header)
    if of_prompt and of_header and of_prompt[0].strip() == of_header[0].strip():
        return prompt[of_prompt.end() :], header[of_header.end() :]
    return prompt, header


def _is_closed_by_next_role(renderer: Renderer) -> bool:
    parting = between(ASKED.then(reply(), user(NEXT)).text(renderer), REPLY, NEXT)
    return bool(MARKER.fullmatch(parting.strip()))


def _adds_a_turn(prompt: str, header: str) -> bool:
    """Whether the prompt has a turn of instructions, and after it the usual header."""
    end = MARKER.match(header)
    if not (end and prompt.startswith(end[0]) and prompt.endswith(header)):
        return False
    return len(prompt.removesuffix(header).split()) > _MOST_HEADER_WORDS


def _frames_the_answer(rest: str, closing: str) -> bool:
    """Whether it is a tag that is closed after the reply, as <answer> is."""
    closer = MARKER.search(closing)
    return bool(closer and are_a_pair(rest.strip(), closer[0]) and not _ROLE.search(rest))


def _chooses_a_kind(rest: str, renderer: Renderer) -> bool:
    """Whether reasoning or a call has something else in its place, such as another channel."""
    asked = between(ASKED.then(reply()).text(renderer, for_reply=False), QUESTION, REPLY)
    plain = _before_reasoning(asked, renderer)
    reasoned = ASKED.then(reply(reasoning=THOUGHT)).text(renderer, for_reply=False)
    called = WITH_TOOLS.then(call(), result()).text(renderer)
    others = [between(reasoned, QUESTION, THOUGHT), between(called, QUESTION, VALUE)]
    choice = plain.removeprefix(shared_start(plain, *filter(None, others))).strip()
    if not choice or not rest.rstrip().endswith(choice):
        return False
    # A marker or a key may announce the choice. Anything more is a part of the header.
    before_choice = rest.rstrip().removesuffix(choice)
    return bool(_ANNOUNCEMENT.fullmatch(before_choice)) and not _ROLE.search(rest)
