"""The ids that a model would sample for a message, straight after the prompt that it is served.

The template's own words come first. Where it leaves out the reasoning, or cannot write text and
calls as one reply, the reply format writes them. The reply reader judges each attempt.
"""

import re
from collections.abc import Callable, Iterator
from itertools import groupby

from tokenlane.chat.chat_format import ChatFormat
from tokenlane.chat.messages.normalise import as_content, as_parts
from tokenlane.chat.templates.probe import REASONING_FIELDS, Message
from tokenlane.plain import check_strings
from tokenlane.prompt import Prompt, last_ids, new_prompt, runs_of
from tokenlane.reply.detokenizer import Stops
from tokenlane.reply.events import Transcript
from tokenlane.reply.formats.format import ReplyFormat
from tokenlane.reply.formats.patterns import AT_START, SLOT, split
from tokenlane.reply.reader import ReplyReader, ReplyRules, ends_in_reasoning
from tokenlane.tokenizer.core import Core, encode_inside
from tokenlane.tokenizer.literals import any_of

# It gives the template's ids for a last message, led by the id before them. It gives None if the
# template does not write that message whole and as one turn.
WriteTurn = Callable[[Message], list[int] | None]
_THINK = ("<think>", "</think>")
_SURROGATE = re.compile("([\ud800-\udfff])")


def sampled_ids(
    chat_format: ChatFormat, prompt: Prompt, message: Message, write: WriteTurn
) -> list[int] | None:
    """None if neither the template nor the format can write all of the message."""
    check_strings(message, "messages")
    writer = _Writer(chat_format, prompt, write)
    own = writer.by_template(message)
    for text in writer.attempts(message, own):
        if reads_back(chat_format.core, prompt, ids := writer.raw.encode(text), message):
            return ids
    return None if own is None else writer.raw.encode(own)


def reads_back(core: Core, prompt: Prompt, ids: list[int], message: Message) -> bool:
    """Whether a reply with these ids has the message's parts, each as what it is."""
    form = prompt.reply_format
    if form is None or not (form.reasoning or form.calls):
        return True
    calls = message.get("tool_calls", ()) if form.calls else ()
    tools = [{"function": {"name": call["function"]["name"]}} for call in calls]
    prompt = new_prompt(runs_of(prompt), like=prompt, _tools=tools)
    reader = ReplyReader(core, prompt, Stops(), ReplyRules(parse_tools=bool(calls)))
    reply = Transcript(reader.read(ids) + reader.end("stop"))
    if message.get("reasoning", "").strip() and not reply.text_of("reasoning"):
        return False
    if calls:
        return len(reply.calls) >= len(calls)
    return bool(reply.text_of("content")) or not text_of(message).strip()


def text_of(message: Message) -> str:
    return "".join(part.get("text", "") for part in as_parts(message["content"] or ""))


def split_reasoning(message: Message, form: ReplyFormat) -> tuple[str, str]:
    """A message's reasoning and its text. The reasoning may stand at the start of the content."""
    text = text_of(message)
    if reasoning := message.get("reasoning"):
        return reasoning, text
    for opener, closer in filter(None, (form.reasoning_markers, _THINK)):
        reasoning, is_closed, answer = text.partition(closer)
        if is_closed:
            return reasoning.lstrip().removeprefix(opener).strip("\n"), answer.lstrip("\n")
    return "", text


class _RawText:
    """Ids as text in which each added token is one surrogate, which no caller's text can hold."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._ids: list[int] = []

    def decode(self, ids: list[int]) -> str:
        table = self._core.vocabulary().bytes
        text = ""
        for is_added, run in groupby(ids, self._core.added.__contains__):
            if is_added:
                text += "".join(map(self._char, run))
            else:
                text += b"".join([table[token_id] for token_id in run]).decode(errors="replace")
        return text

    def marker(self, pattern: str) -> str:
        """A format's own words, with its tokens as tokens."""
        added = self._core.added_ids
        present = any_of([token for token in added if token in pattern])
        return re.sub(present, lambda found: self._char(added[found[0]]), pattern)

    def encode(self, text: str) -> list[int]:
        ids = []
        for piece in filter(None, _SURROGATE.split(text)):
            if _SURROGATE.match(piece):
                ids.append(self._ids[ord(piece) - 0xD800])
            else:
                ids += encode_inside(self._core, piece, "none") or self._core.encode(piece, "none")
        return ids

    def _char(self, token_id: int) -> str:
        if token_id not in self._ids:
            self._ids.append(token_id)
        return chr(0xD800 + self._ids.index(token_id))


class _Writer:
    def __init__(self, chat_format: ChatFormat, prompt: Prompt, write: WriteTurn) -> None:
        self.raw = _RawText(chat_format.core)
        self._chat_format = chat_format
        self._form = chat_format.reply_format or ReplyFormat("plain")
        self._prompt = prompt
        self._write = write

    def by_template(self, message: Message) -> str | None:
        """The turn's first token may reach back into the prompt, and that part is left out."""
        if (ids := self._write(message)) is None:
            return None
        before, first = self.raw.decode(ids[:1]), self.raw.decode(ids[1:2])
        prompt_end = self.raw.decode(last_ids(self._prompt, 16))
        shared = [at for at in range(len(first)) if prompt_end.endswith(before + first[:at])]
        return self.raw.decode(ids[1:])[max(shared, default=0) :]

    def attempts(self, message: Message, own: str | None) -> Iterator[str]:
        if own is not None:
            yield own
        reasoning, text = split_reasoning(message, self._form)
        if reasoning and not self._form.reasoning:
            return
        bare = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
        for answer in self._answers(bare, text):
            yield self._reasoning(reasoning) + answer

    def _reasoning(self, reasoning: str) -> str:
        """It closes what the prompt has opened, even if there is nothing to say."""
        if not self._form.reasoning:
            return ""
        head, _, tail = split(self._form.reasoning[0].removeprefix(AT_START))
        closed = reasoning.strip("\n") + self.raw.marker(tail)
        if ends_in_reasoning(self._chat_format.core, self._prompt):
            return closed
        return self.raw.marker(head) + closed if reasoning else ""

    def _answers(self, bare: Message, text: str) -> Iterator[str]:
        """All that follows the reasoning."""
        traits = self._chat_format.traits
        content = as_content(text, traits) if text or traits.calls_beside_text else None
        if (whole := self._without_reasoning(bare | {"content": content})) is not None:
            yield whole
        if not (text and "tool_calls" in bare and self._form.calls):
            return
        content = as_content("", traits) if traits.calls_beside_text else None
        if (calls := self._without_reasoning(bare | {"content": content})) is not None:
            yield text + calls
            # A call with no marker of its own, as Llama's, needs one after text.
            for head, _, _ in map(split, self._form.calls):
                if not (head.startswith(AT_START) or SLOT.search(head)):
                    yield text + self.raw.marker(head.rstrip()) + calls

    def _without_reasoning(self, message: Message) -> str | None:
        """Many templates write the markers even around no reasoning."""
        text = self.by_template(message)
        for marker in map(self.raw.marker, self._form.reasoning_markers or ()):
            if text and text.lstrip().startswith(marker):
                text = text.lstrip().removeprefix(marker).lstrip("\n")
        return text
