"""Ids as the page shows them. These are jobs, which run wherever the pool puts them."""

import unicodedata
from collections import Counter

from msgspec import Struct

from tokenlane.api.fields import Object
from tokenlane.chat.masks.example import example_of, trained_messages
from tokenlane.chat.messages.conversation import Conversation, conversation_of
from tokenlane.chat.messages.normalise import as_parts
from tokenlane.chat.renderer import Renderer, control_ids, message_shares
from tokenlane.chat.templates.probe import Message
from tokenlane.prompt import Prompt, tools_of
from tokenlane.reply.detokenizer import Stops, TextDecoder
from tokenlane.reply.events import Transcript, message_of
from tokenlane.reply.reader import ReplyReader, ReplyRules
from tokenlane.tokenizer.tokenizer import core_of

_PREVIEW_CHARS = 80
_CONTROL_NAMES = {"\t": "TAB", "\n": "LINE FEED", "\r": "CARRIAGE RETURN"}
# Unicode files these under marks and letters, though they show nothing.
_BLANK_NAMES = ("VARIATION SELECTOR", "FILLER", "GRAPHEME JOINER")


class TokenView(Struct):
    id: int
    # The characters that this token completes. Empty if it ends inside its only one.
    text: str
    # In hex, with spaces between.
    bytes: str
    # Whether it is a control token, which only a template may write.
    control: bool


class Share(Struct):
    role: str
    preview: str
    count: int


class Tokens(Struct):
    """What a `TokenView` holds, in columns, which are a tenth of the work."""

    ids: list[int]
    texts: list[str]
    bytes_by_id: dict[int, str]
    control_ids: list[int]
    # The name of each character in `texts` that has no shape of its own.
    invisible: dict[str, str]
    # For a chat: its messages, and each id's place among them, or -1 for the template's own ids.
    messages: list[Share] = []
    message_indices: list[int] = []
    # For a training example: 1 for each id that is trained on.
    mask: list[int] = []
    # The hash of each image, by the place of its first id.
    images: dict[int, str] = {}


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
    return [
        TokenView(token_id, text, view.bytes_by_id[token_id], token_id in control)
        for token_id, text in zip(ids, view.texts, strict=True)
    ]


def view_ids(renderer: Renderer, ids: list[int], chat: Conversation | None = None) -> Tokens:
    core = core_of(renderer.tokenizer)
    table = core.vocabulary().bytes
    whole_texts = core.vocabulary().texts()
    decoder = TextDecoder(core, (), False)
    texts = []
    for token_id in ids:
        text = None if decoder.pending or decoder.at_start else whole_texts[token_id]
        texts.append(text or decoder.push(token_id))
    distinct = set(ids)
    control = control_ids(renderer, chat.chat_template if chat else None, bool(chat and chat.tools))
    names = {char: _name_if_invisible(char) for char in set("".join(set(texts)))}
    return Tokens(
        ids,
        texts,
        {token_id: table[token_id].hex(" ") for token_id in distinct},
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
    return view


def view_example(renderer: Renderer, prompt: Prompt) -> Tokens:
    """The prompt is a whole conversation, with no generation prompt."""
    conversation = conversation_of(prompt)
    shares = message_shares(renderer, prompt)
    assert conversation
    assert shares
    example = example_of(prompt, shares, trained_messages(conversation.messages, False))
    view = view_ids(renderer, example.ids, conversation)
    view.mask = example.mask
    _add_shares(view, conversation, example.message_indices, ())
    return view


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


def _add_shares(
    view: Tokens, conversation: Conversation, indices: list[int], dropped: tuple[int, ...]
) -> None:
    """Messages are numbered as they were sent, so the dropped ones keep their places."""
    labels = [(message["role"], _preview(message)) for message in conversation.messages]
    for index in dropped:
        labels.insert(index, ("dropped", "It was left out to make the prompt fit."))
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
