"""Whether each prompt of a conversation begins with the one before, as a prefix cache needs."""

import re
from collections.abc import Iterator
from itertools import pairwise

from tokenlane.chat.learning.markup import MARKER, before_reasoning
from tokenlane.chat.renderer import Renderer, source_of
from tokenlane.diagnosis.chats import (
    ASKED,
    INSTRUCTED,
    QUESTION,
    REPLY,
    RESULT,
    SYSTEM,
    TOOL,
    VALUE,
    WITH_TOOLS,
    Chat,
    after,
    call,
    reply,
    result,
    system,
    user,
)
from tokenlane.diagnosis.findings import Finding, quote, quote_difference
from tokenlane.errors import InvalidInput
from tokenlane.tokenizer.literals import any_of

_TOPIC = "history"
# Enough turns, and texts long enough, to meet a template that drops or shortens the old ones.
_TURNS = 24
_WORDS = "Some Words,  and more.\n\nA second paragraph. " * 16
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])[^"']*%-?[HIMSTXRcfrs][^"']*\1\s*\)""")
_TIME = "Qtime"


def check_history(renderer: Renderer) -> Finding:
    if clock := _written_clock(renderer):
        return Finding(
            "problem",
            _TOPIC,
            f"The template writes the time of day, with {quote(clock)}. So the history is "
            "rewritten for each request, and prefix caches miss.",
            "Write only the date, or put the time in the newest message.",
        )
    steps = _agent_steps()
    for chat in (_dialogue(ASKED, _TURNS)[-1], steps[-1] if steps[1].text(renderer) else ASKED):
        try:
            chat.prompt(renderer)
        except InvalidInput as error:
            text = f"The template cannot write a history of {len(chat.messages)} messages."
            return Finding("problem", _TOPIC, text, str(error))
    for chats in _conversations(renderer):
        for earlier, later in pairwise(chats):
            if change := _change(renderer, earlier, later):
                return Finding(
                    "problem",
                    _TOPIC,
                    "The history is rewritten, so prefix caches miss. As a conversation grows from "
                    f"{len(earlier.messages)} to {len(later.messages)} messages, {change[0]} "
                    f"becomes {change[1]}.",
                    "Write each message in the same way, whatever follows it. Look for loop.last, "
                    "or for the length or a slice of messages.",
                )
    return Finding("ok", _TOPIC, "Earlier turns stay as they were, apart from what is by design.")


def _written_clock(renderer: Renderer) -> str | None:
    """The template's call for the time, if its result comes before the first message's end."""
    for chat in (ASKED, INSTRUCTED, WITH_TOOLS):
        source = source_of(renderer, None, bool(chat.tools))
        if clock := _CLOCK.search(source):
            marked = Renderer(renderer.tokenizer, chat_template=_CLOCK.sub(repr(_TIME), source))
            if _TIME in chat.text(marked):
                return clock[0]
    return None


def _conversations(renderer: Renderer) -> Iterator[list[Chat]]:
    """Each is the list of requests that a client sends, one after another."""
    question = user(_text(QUESTION, 0))
    yield _dialogue(Chat([question]), _TURNS)
    yield (steps := _agent_steps())
    for start in (Chat([system(), question]), *steps[:2]):
        chats = _dialogue(start, 3)
        if not _moves_instructions(renderer, chats[-1]):
            yield chats


def _agent_steps() -> list[Chat]:
    """A question, and then a call and its result more in each."""
    steps = [Chat([user(_text(QUESTION, 0))], tools=WITH_TOOLS.tools)]
    for number in range(4):
        called = call(f"{VALUE}{number}", first=number)
        steps.append(steps[-1].then(called, result(_text(RESULT, number), number)))
    return steps


def _moves_instructions(renderer: Renderer, chat: Chat) -> bool:
    """A template with no headers, as Mistral's are, has no turn for a system prompt or for tools.

    It may move them to the last user's turn by design.
    """
    if ASKED.text(renderer) != ASKED.text(renderer, for_reply=False):
        return False
    last_turn = after(chat.text(renderer), REPLY)
    return SYSTEM in last_turn or TOOL in last_turn


def _dialogue(start: Chat, turns: int) -> list[Chat]:
    chats = [start]
    for number in range(1, turns):
        chats.append(chats[-1].then(reply(_text(REPLY, number)), user(_text(QUESTION, number))))
    return chats


def _text(word: str, number: int) -> str:
    return f"{word} {_WORDS}{word}{number}end"


def _change(renderer: Renderer, earlier: Chat, later: Chat) -> tuple[str, str] | None:
    """A piece of the text that a cache holds after `earlier`, and what `later` has there."""
    new = later.text(renderer)
    answer = later.messages[len(earlier.messages)]
    old = earlier.text(renderer)
    if not (old and new):
        return None
    # What follows the last message is the generation prompt, which has a check of its own.
    last_word = earlier.messages[-1]["content"].split()[-1]
    if last_word in old:
        old = old.rpartition(last_word)[0] + last_word
        if not _goes_on_from(old, new, renderer):
            return quote_difference(old, new)
    # The cache also holds the reply as the model wrote it.
    sampled = answer["content"]
    if sampled not in new and sampled in earlier.then(answer).text(renderer, for_reply=False):
        start = new.find(sampled.split()[0], len(old))
        return quote_difference(sampled, new[start if start >= 0 else len(old) :])
    return None


def _goes_on_from(old: str, new: str, renderer: Renderer) -> bool:
    """Reasoning is removed from old turns by design, and so are the markers of empty reasoning."""
    if new.startswith(old):
        return True
    form = ASKED.prompt(renderer).reply_format
    markers = [marker for marker in MARKER.findall(old) if before_reasoning(marker) != marker]
    markers += (form and form.reasoning_markers) or ()
    reasoning = re.compile(any_of(markers))
    if not reasoning.search(old):
        return False
    # A template spaces a turn differently once its reasoning is gone.
    old = "".join(reasoning.sub("", old).split())
    new = "".join(reasoning.sub("", new).split())
    return new.startswith(old)
