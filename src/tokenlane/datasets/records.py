"""The shapes in which data sets keep a text, a chat or a preference, each to one `Record`.

A chat's record has the fields of a chat request, which become the arguments of `Renderer.render`.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import Struct, structs

from tokenlane.chat.renderer import Renderer, chat_format_of
from tokenlane.datasets.turns import from_sharegpt, with_whole_numbers, without_tags
from tokenlane.errors import InvalidInput
from tokenlane.plain import is_too_deep
from tokenlane.prompt import Prompt
from tokenlane.tools import check_tools

# A text, or a list of messages.
TextOrChat = str | list[Any]

_USUAL_FIELDS = ("text", "prompt", "messages")
# These hold the content of a record that has none of the usual ones.
_OTHER_FIELDS = ("conversations", "conversation", "instruction", "chosen")
CONTENT_FIELDS = (*_USUAL_FIELDS, *_OTHER_FIELDS)
# These hold the prompt of a preference that has none of the others.
_QUESTION_FIELDS = ("question", "query", "problem", "input")
_ANSWERS = ("completion", "response", "output", "answer")
_ANSWER_FIELDS = {"prompt": ("completion", "response"), "instruction": _ANSWERS[:3]}
_MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios")
# What these hold is a part of a record. It is trained on, or the record is refused.
_TEXT_FIELDS = (
    *(*CONTENT_FIELDS, *_QUESTION_FIELDS, *_ANSWERS, "rejected", "context", "history"),
    *("system", "system_prompt", "reasoning", "reasoning_content", "thinking"),
)
KNOWN_FIELDS = (
    *(*_TEXT_FIELDS, *_MEDIA_FIELDS, "id", "custom_id", "body", "label", "kto_tag"),
    *("preferred_output", "non_preferred_output", "tools", "tool_choice", "documents"),
    *("reasoning_effort", "chat_template", "chat_template_kwargs", "add_generation_prompt"),
    *("continue_final_message", "max_prompt_tokens", "overflow"),
)
# These keys say something about a message or a part, and are not what it says.
_LABELS = ("role", "from", "type")


class Columns(NamedTuple):
    """The columns that a user has named. With any of them, a record is a chat."""

    system: str | None = None
    prompt: str | None = None
    answer: str | None = None
    chosen: str | None = None
    rejected: str | None = None


class Record(Struct, frozen=True):
    # It is None for a preference whose answers each hold the prompt too.
    content: TextOrChat | None
    # What follows the content: nothing, a completion, or a chosen and a rejected answer.
    # Only training reads them, so they are not checked yet.
    answers: tuple[object, ...]
    # The record's other fields, such as `tools`.
    fields: dict[str, Any]
    # Whether the user has said which fields to read, and so knows that the others are left out.
    is_named: bool = False
    # The field that the content was read from.
    source: str = ""


def read_record(value: object, field: str | None, columns: Columns) -> Record:
    """`field` names the one field to encode, in place of the shapes that we know."""
    if not isinstance(value, dict):
        if any(columns):
            raise InvalidInput("It has no columns. Leave out the flags that name them.")
        return Record(as_text_or_chat(value), (), {})
    if "custom_id" in value and isinstance(value.get("body"), dict):
        value = _from_batch_line(value, field)
    if "preferred_output" in value:
        value = _from_openai_preference(value)
    if field is not None:
        if value.get(field) is None:
            raise _no_value(value, (field,))
        return Record(as_text_or_chat(value[field]), (), value, is_named=True)
    if media := next(filter(value.get, _MEDIA_FIELDS), None):
        raise InvalidInput(
            f"Its {media!r} would be lost. Put each image into its message, as a data: URL."
        )
    if any(columns):
        record = _known_shape(_renamed(value, columns), is_chat=True)
        return structs.replace(record, is_named=True)
    if value.get("system_prompt") and not value.get("system"):
        value = value | {"system": value["system_prompt"]}
    return _known_shape(value, is_chat=bool(value.get("system")))


def _renamed(record: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """The named columns take the usual names, and the place of any that have those."""
    named: dict[str, Any] = {}
    for usual, column in columns._asdict().items():
        value = record.get(column) if column else None
        if column and (column not in record if usual == "system" else value in (None, "")):
            raise InvalidInput(f"It has no value for {column!r}. It has {list(record)!r:.200}.")
        if column:
            is_number = isinstance(value, int | float)
            named["completion" if usual == "answer" else usual] = (
                json.dumps(value) if is_number else value
            )
    hidden = [*filter(None, columns)]
    if columns.prompt:
        hidden += [name for name in CONTENT_FIELDS if name != "chosen"]
    if columns.answer:
        hidden += ["chosen", "rejected"]
    rest = {name: value for name, value in record.items() if name not in hidden}
    answer = next((rest[name] for name in _ANSWERS if rest.get(name)), None)
    return rest | {"completion": answer} | named


def _known_shape(record: dict[str, Any], is_chat: bool) -> Record:
    """With `is_chat`, a prompt that is a text is a user's message."""
    found = [name for name in _USUAL_FIELDS if record.get(name) is not None]
    is_preference = record.get("chosen") is not None and record.get("rejected") is not None
    if len(found) > 1 and not is_preference:
        has = " and ".join(map(repr, found))
        raise InvalidInput(f"It has {has}. Name one of {list(record)!r:.200} with --field.")
    found = found or [name for name in _OTHER_FIELDS if record.get(name) is not None]
    if not found:
        raise _no_value(record, _USUAL_FIELDS)
    field = found[0]
    if field == "text":
        return Record(as_text_or_chat(record[field]), (), record)
    answers = (record["chosen"], record["rejected"]) if is_preference else _answer(record, field)
    if field == "instruction":
        return Record(_alpaca_chat(record), answers, record)
    if field == "chosen" and is_preference:
        question = next(filter(record.get, _QUESTION_FIELDS), None)
        if question is None:
            return Record(None, answers, record)
        field = question
        is_chat = True
    content = as_text_or_chat(record[field])
    if is_chat and isinstance(content, str):
        content = [{"role": "user", "content": content}]
    return Record(content, answers, record, source=field)


def check_all_is_read(record: Record) -> None:
    """For training: refuse a record that has a part which its sequences would lack."""
    fields = record.fields
    if record.is_named or not fields:
        return
    is_chat = any(isinstance(part, list | dict) for part in (record.content, *record.answers))
    read = [record.content, *record.answers, fields.get("system") if is_chat else None]
    names = [name for name in _TEXT_FIELDS if name in fields and name != record.source]
    if not is_chat:
        names += ["tools", "documents"]
    if record.content is None and not any(isinstance(each, list) for each in record.answers):
        # Two bare answers may well have their question under some other name.
        names += [name for name in fields if isinstance(fields[name], str) and " " in fields[name]]
    for name in names:
        value = fields.get(name)
        if name in ("history", "tools"):
            value = parse_nested_json(value, f'"{name}"')
        if not any(value is part for part in read) and not is_repeated_in(value, read):
            raise InvalidInput(
                f"Its {name!r} would not be trained on. Remove it, or name the columns to read "
                "with --field, or with --prompt-column and --answer-column."
            )


def is_repeated_in(part: object, whole: object) -> bool:
    """Whether each text of a part is in the whole, as many data sets keep it twice."""
    texts = [text.strip() for text in _texts_in(part)]
    all_text = "\0".join(_texts_in(whole)) if texts else ""
    return all(text in all_text for text in texts)


def _texts_in(value: object) -> Iterator[str]:
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, list):
            waiting += item
        elif isinstance(item, dict):
            waiting += [item[key] for key in item if key not in _LABELS]


def _answer(record: dict[str, Any], field: str) -> tuple[object, ...]:
    """The one answer to the content in `field`, or nothing."""
    for name in _ANSWER_FIELDS.get(field, ("completion",)):
        if record.get(name) is not None:
            return (record[name],)
    return ()


def _no_value(record: dict[str, Any], wanted: tuple[str, ...]) -> InvalidInput:
    if null := next((name for name in wanted if name in record), None):
        return InvalidInput(f"Its {null!r} is null.")
    names = " or ".join(map(repr, wanted))
    return InvalidInput(
        f"It has no value for {names}. Name one of {list(record)!r:.200} with --field, or with "
        "--prompt-column and --answer-column."
    )


def as_text_or_chat(value: object) -> TextOrChat:
    if isinstance(value, str):
        return value
    if isinstance(value, dict) and ("role" in value or "from" in value):
        value = [value]
    # A batch's request may hold several texts, or ids.
    if not isinstance(value, list) or (value and isinstance(value[0], str | int)):
        shown = json.dumps(value, default=repr)
        raise InvalidInput(f"Expected a text or a list of messages, not {shown:.40}.")
    return list(map(from_sharegpt, value))


def _alpaca_chat(record: dict[str, Any]) -> TextOrChat:
    texts = [record["instruction"], record.get("input") or record.get("context") or ""]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidInput('Its "instruction" and "input" must be texts.')
    history = parse_nested_json(record.get("history"), '"history"') or []
    if not isinstance(history, list) or not all(map(_is_pair, history)):
        raise InvalidInput('Its "history" must be a list of [question, answer] pairs.')
    messages = []
    for question, answer in history:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return [*messages, {"role": "user", "content": "\n\n".join(filter(None, texts))}]


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2


def _from_batch_line(line: dict[str, Any], field: str | None) -> dict[str, Any]:
    """A line of OpenAI's batch files. Its request is the record, under the line's id."""
    if field in line or any(name in line for name in _USUAL_FIELDS):
        return line
    url = str(line.get("url"))
    if url.endswith(("/responses", "/messages")):
        raise InvalidInput(f"A request to {url:.40} is rendered by the server. Post it there.")
    request: dict[str, Any] = line["body"] | {"id": line["custom_id"]}
    if url.endswith("/embeddings"):
        request["text"] = request.get("input")
    return request


def _from_openai_preference(line: dict[str, Any]) -> dict[str, Any]:
    """A line of OpenAI's preference files. Its `input` is a chat request."""
    request = parse_nested_json(line.get("input"), '"input"')
    if not isinstance(request, dict) or line.get("non_preferred_output") is None:
        raise InvalidInput('Its "preferred_output" needs an "input" and a "non_preferred_output".')
    answers = {"chosen": line["preferred_output"], "rejected": line["non_preferred_output"]}
    return {name: line[name] for name in line if name != "input"} | request | answers


def parse_nested_json(value: object, name: str) -> object:
    """Data sets often keep a nested value as JSON text. An empty cell is no value."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"Its {name} is not valid JSON ({error}).") from None


def tidied(renderer: Renderer, messages: list[Any], fields: Mapping[str, Any]) -> list[Any]:
    """The messages without what only a data set's way of writing has put into them."""
    tools, template = fields.get("tools"), fields.get("chat_template")
    if not isinstance(template, str | None):
        return messages  # The renderer says what is wrong with it.
    messages = without_tags(messages, chat_format_of(renderer, template, bool(tools)))
    if not tools or is_too_deep(messages):
        return messages
    return with_whole_numbers(messages, check_tools(tools) or ())


def render_request(
    renderer: Renderer, request: Mapping[str, Any], add_generation_prompt: bool
) -> Prompt:
    for flag in ("add_generation_prompt", "continue_final_message"):
        if not isinstance(request.get(flag), bool | None):
            raise InvalidInput(f"{flag} must be true or false.", param=flag)
    return renderer.render(
        messages_of(request),
        add_generation_prompt=add_generation_prompt and request.get("add_generation_prompt"),
        continue_final_message=bool(request.get("continue_final_message")),
        **options_of(request),
    )


def messages_of(request: Mapping[str, Any]) -> Any:
    """Anthropic's requests and ShareGPT's files keep the system text beside the messages."""
    messages = request.get("messages", ())
    system = request.get("system")
    if not system or not isinstance(messages, list) or not messages:
        return messages
    opening = {"role": "system", "content": system}
    # Some data sets have it in both places.
    return messages if messages[0] == opening else [opening, *messages]


def options_of(request: Mapping[str, Any]) -> dict[str, Any]:
    """The options that `render` and `example` share."""
    variables = request.get("chat_template_kwargs")
    if request.get("documents") is not None and isinstance(variables or {}, dict):
        variables = {**(variables or {}), "documents": request["documents"]}
    return {
        "tools": request.get("tools"),
        "tool_choice": request.get("tool_choice"),
        "reasoning_effort": request.get("reasoning_effort"),
        "template_kwargs": variables,
        "chat_template": request.get("chat_template"),
        "max_prompt_tokens": request.get("max_prompt_tokens"),
        "overflow": request.get("overflow") or "error",
    }
