"""Ids as the page shows them. These are jobs, which run wherever the pool puts them."""

import unicodedata
from codecs import utf_8_decode
from collections import Counter
from itertools import chain

from msgspec import Struct

from tokenlane.api.fields import Object
from tokenlane.chat.masks.example import MARKS
from tokenlane.chat.messages.conversation import Conversation, conversation_of
from tokenlane.chat.messages.normalise import as_parts
from tokenlane.chat.renderer import Renderer, control_ids, draft_of, message_shares, split_of
from tokenlane.chat.templates.probe import Message
from tokenlane.generation.prompts import MAX_RUN_CHARS, check_runs_in_messages
from tokenlane.generation.request import Chat, Fit
from tokenlane.prompt import Prompt, tools_of
from tokenlane.reply.detokenizer import Stops
from tokenlane.reply.events import Transcript, message_of
from tokenlane.reply.reader import ReplyReader, ReplyRules
from tokenlane.tokenizer.tokenizer import core_of
from tokenlane.tokenizer.vocabulary import Vocabulary

_PREVIEW_CHARS = 80
_DROPPED = ("dropped", "It was left out to make the prompt fit.")
_CONTROL_NAMES = {
    "\t": "TAB",
    "\n": "LINE FEED",
    "\v": "VERTICAL TAB",
    "\f": "FORM FEED",
    "\r": "CARRIAGE RETURN",
    "\x85": "NEXT LINE",
}
# Unicode files these under marks, letters and symbols, though they show nothing.
_BLANK_NAMES = ("VARIATION SELECTOR", "FILLER", "GRAPHEME JOINER", "PATTERN BLANK")


class TokenView(Struct):
    id: int
    # The characters that this token adds to the decoded text, which may be none.
    text: str
    # In hex, with spaces between.
    bytes: str
    # Whether it is a control token, which only a template may write.
    control: bool


class Share(Struct):
    role: str
    preview: str
    count: int


class Reply(Struct):
    start: int
    end: int
    request_id: str
    finish_reason: str


class Inherited(Struct):
    """A sampled reply that a sequence holds, and that another one trains on."""

    start: int
    end: int
    sequence: int


class Tokens(Struct):
    """What a `TokenView` holds, in columns, which are a tenth of the work."""

    ids: list[int]
    texts: list[str]
    # The first token as it is decoded. Some vocabularies drop its space there.
    opening: str
    # The places of the tokens with bytes that belong to no character.
    broken: list[int]
    bytes_by_id: dict[int, str]
    control_ids: list[int]
    # The name of each character in `texts` that has no shape of its own.
    invisible: dict[str, str]
    # For a chat: its messages, and each id's place among them, or -1 for the template's own ids.
    messages: list[Share] = []
    message_indices: list[int] = []
    # The messages of which the template has left out a text, such as old reasoning.
    incomplete: list[int] = []
    # For a training example or an episode's sequence: 1 for each id that is trained on.
    mask: list[int] = []
    # For an episode's sequence.
    logprobs: list[float | None] = []
    replies: list[Reply] = []
    inherited: list[Inherited] = []
    # The hash of each image, by the place of its first id.
    images: dict[int, str] = {}


class ExampleLine(Struct):
    count: int
    trained: int
    # The messages that it trains on.
    messages: list[int]


class Examples(Struct):
    lines: list[ExampleLine]
    # Why there is more than one.
    causes: list[str]
    # The index of the one whose tokens these are.
    chosen: int
    tokens: Tokens
    # Those of the messages.
    ignored_fields: list[str]


class ParsedOutput(Struct):
    message: Object
    finish_reason: str
    # How many of the ids were read before the reply ended.
    count: int
    # Whether the server would have left the calls in the content, since no tools were offered.
    lacks_tools: bool


def view_each(renderer: Renderer, ids: list[int]) -> list[TokenView]:
    view = view_ids(renderer, ids)
    control = set(view.control_ids)
    texts = [view.opening, *view.texts[1:]] if ids else []
    return [
        TokenView(token_id, text, view.bytes_by_id[token_id], token_id in control)
        for token_id, text in zip(ids, texts, strict=True)
    ]


def view_ids(renderer: Renderer, ids: list[int], chat: Conversation | None = None) -> Tokens:
    vocabulary = core_of(renderer.tokenizer).vocabulary()
    texts, broken = _texts_of(vocabulary, ids)
    distinct = set(ids)
    control = control_ids(renderer, chat.chat_template if chat else None, bool(chat and chat.tools))
    names = {char: _name_if_invisible(char) for char in set("".join(set(texts)))}
    return Tokens(
        ids,
        texts,
        _opening(vocabulary, ids[0], texts[0]) if ids else "",
        broken,
        {token_id: _bytes_of(vocabulary, token_id).hex(" ") for token_id in distinct},
        sorted(control & distinct),
        {char: name for char, name in names.items() if name},
    )


def view_prompt(renderer: Renderer, prompt: Prompt, has_shares: bool) -> Tokens:
    """`has_shares` is false if the ids were changed after the template wrote them."""
    conversation = conversation_of(prompt)
    view = view_ids(renderer, list(prompt.ids), conversation)
    view.images = {image.offset: image.hash for image in prompt.media}
    if conversation and has_shares and (shares := message_shares(renderer, prompt)):
        _add_shares(view, conversation, shares.message_indices, prompt.dropped)
        view.incomplete = sorted(shares.incomplete)
    return view


def view_examples(renderer: Renderer, chat: Chat, fit: Fit, chosen: int) -> Examples:
    """The chat has no generation prompt. If it has no example `chosen`, its last is shown."""
    if chat.size > MAX_RUN_CHARS:
        check_runs_in_messages(chat.messages)
    examples, causes = split_of(renderer, chat, False, fit.max_prompt_tokens, fit.overflow)
    lines = []
    for each in examples:
        trained = [at for at, is_in in zip(each.message_indices, each.mask, strict=True) if is_in]
        lines.append(ExampleLine(len(each.ids), len(trained), sorted(set(trained))))
    chosen = min(chosen, len(examples) - 1)
    example = examples[chosen]
    draft = draft_of(renderer, chat)
    view = view_ids(renderer, example.ids, draft.conversation)
    view.mask = example.mask
    _add_shares(view, draft.conversation, example.message_indices, ())
    # An earlier example ends before the conversation does.
    del view.messages[max(example.message_indices) + 1 :]
    for index in example.dropped:
        view.messages[index] = Share(*_DROPPED, 0)
    marks = {f"messages.{mark}" for mark in (*MARKS, "label")}
    ignored = sorted(set(chain.from_iterable(draft.ignored_fields)) - marks)
    return Examples(lines, sorted(causes), chosen, view, ignored)


def read_reply(renderer: Renderer, prompt: Prompt, ids: list[int], stops: Stops) -> ParsedOutput:
    can_call = bool(prompt.reply_format and prompt.reply_format.calls)
    rules = ReplyRules(parse_tools=can_call)
    reader = ReplyReader(core_of(renderer.tokenizer), prompt, stops, rules)
    transcript = Transcript([*reader.read(ids), *reader.end("stop")])
    assert transcript.finish
    lacks_tools = bool(transcript.calls) and not tools_of(prompt)
    return ParsedOutput(
        message_of(transcript), transcript.finish.reason, reader.token_count, lacks_tools
    )


def _texts_of(vocabulary: Vocabulary, ids: list[int]) -> tuple[list[str], list[int]]:
    """The characters that each token completes, and the places of the broken tokens.

    U+FFFD stands in the token whose bytes it replaces, and not in the one that follows.
    """
    whole_texts = vocabulary.texts()
    texts: list[str] = []
    broken = []
    pending = b""
    for index, token_id in enumerate(ids):
        if not pending and token_id < len(whole_texts) and (whole := whole_texts[token_id]):
            texts.append(whole)
            continue
        data = _bytes_of(vocabulary, token_id)
        if pending and not _can_be_utf_8(pending + data[:1]):
            texts[-1] += pending.decode(errors="replace")
            broken.append(index - 1)
            pending = b""
        data = pending + data
        if not _can_be_utf_8(data):
            broken.append(index)
        text, used = utf_8_decode(data, "replace", False)
        texts.append(text)
        pending = data[used:]
    return texts, broken


def _can_be_utf_8(start: bytes) -> bool:
    try:
        utf_8_decode(start, "strict", False)
    except UnicodeDecodeError:
        return False
    return True


def _bytes_of(vocabulary: Vocabulary, token_id: int) -> bytes:
    """An engine can sample an id that only pads the vocabulary."""
    return vocabulary.bytes[token_id] if token_id < len(vocabulary.bytes) else b""


def _opening(vocabulary: Vocabulary, token_id: int, text: str) -> str:
    data = _bytes_of(vocabulary, token_id)
    if not data or vocabulary.opening_bytes(token_id) == data:
        return text
    return vocabulary.opening_bytes(token_id).decode(errors="replace")


def _add_shares(
    view: Tokens, conversation: Conversation, indices: list[int], dropped: tuple[int, ...]
) -> None:
    """Messages are numbered as they were sent, so the dropped ones keep their places."""
    labels = [(message["role"], _preview(message)) for message in conversation.messages]
    for index in dropped:
        labels.insert(index, _DROPPED)
    counts = Counter(indices)
    view.messages = [Share(*label, counts[index]) for index, label in enumerate(labels)]
    view.message_indices = indices


def _preview(message: Message) -> str:
    parts = as_parts(message["content"] or "")
    texts = [part.get("text", f"[{part['type']}]")[:_PREVIEW_CHARS] for part in parts]
    calls = [f"{call['function']['name']}()" for call in message.get("tool_calls", ())]
    return " ".join(texts + calls).strip()[:_PREVIEW_CHARS]


def _name_if_invisible(char: str) -> str | None:
    name = _CONTROL_NAMES.get(char) or unicodedata.name(char, "")
    category = unicodedata.category(char)
    is_blank = category[0] == "Z" or any(word in name for word in _BLANK_NAMES)
    if char == " " or not (is_blank or category in ("Cc", "Cf")):
        return None
    return f"U+{ord(char):04X} {name or 'CONTROL CHARACTER'}"
