"""Where each assistant turn begins and ends, in a text whose messages' own words are known."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokenlane.chat.masks.frames import Frames
from tokenlane.chat.masks.trace import MessageSpan, Trace
from tokenlane.chat.templates.probe import Message

_SPACES = re.compile(r"\s*")


class TurnLayout(NamedTuple):
    # What the model would have sampled, and the texts of all other messages.
    turns: list[MessageSpan]
    others: list[MessageSpan]
    # What the model would have sampled next, if the text ends in a turn that nothing has closed.
    missing_stop_id: int | None


def lay_out(
    trace: Trace, messages: list[Message], frames_of: Callable[[int], Frames]
) -> TurnLayout:
    """`frames_of` gives the frames for the message at an index."""
    text = trace.text
    blocks = list(_blocks(trace, messages, frames_of))
    limits = [*(block.start for block in blocks[1:]), len(text)]
    turns: list[MessageSpan] = []
    others: list[MessageSpan] = []
    missing_stop_id = None
    done = 0
    last_role = ""
    for block, limit in zip(blocks, limits, strict=False):
        message = messages[block.message]
        if message["role"] == "assistant":
            frames = frames_of(block.message)
            start = _start(text, done, block.start, frames, last_role)
            end = _closed_end(text, block.end, limit, frames)
            if end is None:
                has_calls = "tool_calls" in message
                end = _open_end(text, block.end, limit, frames, has_calls)
                if block.message == len(messages) - 1 and _may_end(text, end, frames):
                    end = len(text)
                    missing_stop_id = frames.call_stop_id if has_calls else frames.text_stop_id
            turns.append(MessageSpan(start, end, block.message))
            done = end
        else:
            others.append(_with_edges(text, block, message))
            done = others[-1].end
        last_role = message["role"]
    return TurnLayout(turns, others, missing_stop_id)


def _blocks(
    trace: Trace, messages: list[Message], frames_of: Callable[[int], Frames]
) -> Iterator[MessageSpan]:
    """Neighbouring texts of one message are joined, unless the template ends a turn between."""
    if not trace.spans:
        return
    block = trace.spans[0]
    for span in trace.spans[1:]:
        is_same = span.message == block.message
        if is_same and messages[span.message]["role"] == "assistant":
            is_same = not frames_of(span.message).stops.search(trace.text, block.end, span.start)
        if is_same:
            block = MessageSpan(block.start, span.end, block.message)
        else:
            yield block
            block = span
    yield block


def _start(text: str, low: int, high: int, frames: Frames, last_role: str) -> int:
    """Where a turn parts from the generation prompt. Its first words are at `high`."""
    opening = frames.after_result if last_role == "tool" else frames.after_user
    for header in opening.headers:
        if (at := text.find(header, low, high)) >= 0:
            return _after_shared(text, at + len(header), opening.rest)
    if last_role in ("user", "tool"):
        at = _after_shared(text, low, opening.words)
        if at > low or not opening.headers:
            return min(at, high)
    marker = frames.openers.search(text, low, high)
    return marker.start() if marker else high


def _after_shared(text: str, at: int, words: list[str]) -> int:
    for word in words:
        if not text.startswith(word, at):
            break
        at += len(word)
    return at


def _closed_end(text: str, low: int, high: int, frames: Frames) -> int | None:
    found = frames.stops.search(text, low, high) or frames.ends.search(text, low, high)
    return found.end() if found else None


def _open_end(text: str, low: int, high: int, frames: Frames, has_calls: bool) -> int:
    """A turn that no marker closes ends with its words or calls, and the whitespace after them."""
    end = low
    for closer in frames.call_closers if has_calls else ():
        if (at := text.rfind(closer, low, high)) >= 0:
            end = max(end, at + len(closer))
    spaces = _SPACES.match(text, end, high)
    assert spaces
    return spaces.end()


def _may_end(text: str, at: int, frames: Frames) -> bool:
    """Some templates open another turn even where no generation prompt is asked for."""
    headers = frames.after_user.headers
    return not (headers and headers[-1] in text[at:])


def _with_edges(text: str, block: MessageSpan, message: Message) -> MessageSpan:
    """Tags stand inside a text's whitespace, and inside what the template looks for."""
    content = message["content"]
    spare = len(content) - (block.end - block.start) if type(content) is str else 0
    if spare <= 0:
        return block
    at = text.find(content, max(block.start - spare, 0), block.end + spare)
    return block if at < 0 else MessageSpan(at, at + len(content), block.message)
