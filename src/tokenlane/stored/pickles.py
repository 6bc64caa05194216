"""Each kind of pickle, as plain data and back.

A kind is the name of a public class. The keys of its data are a stored format, so they do not
follow the names of private attributes. Each function imports only what its own kind needs.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import tokenlane
from tokenlane import errors

VERSION = 3
Data = dict[str, Any]
_CONVERSATION_KEYS = (
    "messages",
    "tools",
    "variables",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
    "trusted",
    "salt",
)


def write(value: object) -> tuple[str, Any]:
    kind = next(base.__name__ for base in type(value).__mro__ if base.__name__ in _KINDS)
    return kind, _KINDS[kind][0](value)


def read(kind: str, version: int, data: Any) -> Any:
    if version > VERSION or kind not in _KINDS:
        raise errors.LoadError(
            f"This pickled {kind:.40} is from a later release. Upgrade tokenlane."
        )
    return _KINDS[kind][1](data)


def _write_fields(value: Any) -> Data:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _reader_of(find_class: Callable[[], type]) -> Callable[[Data], Any]:
    """For a dataclass. Its checks are not run again, since a later release may have more."""

    def read_fields(data: Data) -> Any:
        value: object = object.__new__(find_class())
        vars(value).update(data)
        return value

    return read_fields


def _media_class() -> type:
    from tokenlane.prompt import Media

    return Media


def _write_tokenizer(tokenizer: "tokenlane.Tokenizer") -> Data:
    """A loaded tokenizer is stored whole, so a worker needs no files."""
    import msgspec

    if tokenizer._core.value is None and tokenizer._source:
        return dict(zip(("source", "revision", "backend"), tokenizer._source, strict=True))
    core = tokenizer._core()
    return {
        "info": dataclasses.asdict(core.info),
        "pipeline": msgspec.json.encode(core.pipeline),
        "backend": core.backend_choice,
    }


def _read_tokenizer(data: Data) -> "tokenlane.Tokenizer":
    import msgspec

    from tokenlane.model.info import ModelInfo
    from tokenlane.model.load import Model
    from tokenlane.model.pipeline import Pipeline

    if "source" in data:
        return tokenlane.Tokenizer.load(**data, lazy=True)
    pipeline = msgspec.json.decode(data["pipeline"], type=Pipeline)
    return tokenlane.Tokenizer._loaded(Model(ModelInfo(**data["info"]), pipeline), data["backend"])


def _write_renderer(renderer: "tokenlane.Renderer") -> Data:
    """A copy starts with an empty cache."""
    return {
        "tokenizer": renderer.tokenizer,
        "chat_template": renderer._chat_template,
        "reply_format": renderer._reply_format,
        "cache_bytes": renderer._cache_bytes,
    }


def _write_prompt(prompt: "tokenlane.Prompt") -> Data:
    conversation = prompt._conversation
    return {
        "ids": list(prompt.ids),
        "text": prompt.text,
        "media": prompt.media,
        "reply_format": prompt.reply_format,
        "dropped": prompt.dropped,
        "tools": prompt._tools,
        "conversation": conversation and _write_conversation(conversation),
        "sampled": prompt._sampled,
    }


def _read_prompt(data: Data) -> "tokenlane.Prompt":
    from tokenlane.prompt import Run, new_prompt

    return new_prompt(
        [Run.of(data["ids"])],
        _texts=[data["text"]],
        media=data["media"],
        reply_format=data["reply_format"],
        dropped=data["dropped"],
        _tools=data["tools"],
        _conversation=data["conversation"] and _read_conversation(data["conversation"]),
        _sampled=data["sampled"],
    )


def _write_conversation(conversation: object) -> Data:
    return {key: getattr(conversation, key) for key in _CONVERSATION_KEYS}


def _read_conversation(data: Data) -> object:
    from tokenlane.chat.messages.conversation import Conversation

    return Conversation(**{key: data[key] for key in _CONVERSATION_KEYS})


def _write_bad_words(words: "tokenlane.BadWords") -> Data:
    return {"words": words.words, "sequences": words.sequences}


def _write_error(error: errors.TokenlaneError) -> Data:
    """The names of its classes come narrowest first, so the nearest that is still known is used."""
    classes = [base.__name__ for base in type(error).__mro__]
    return {"classes": classes, "args": error.args, "fields": vars(error)}


def _read_error(data: Data) -> errors.TokenlaneError:
    known = vars(errors)
    error_class = next(known[name] for name in data["classes"] if name in known)
    error: errors.TokenlaneError = error_class.__new__(error_class, *data["args"])
    vars(error).update(data["fields"])
    return error


def _write_adapter(adapter: Any) -> Data:
    """The tokenizer and the mixins are other libraries', which pickle them in their own way."""
    return {"tokenizer": adapter._detached(), "mixins": adapter._mixins}


def _read_adapter(data: Data) -> Any:
    from tokenlane.integrations.transformers._drop_in import adapt

    return adapt(data["tokenizer"], *data["mixins"])


# For each kind, what writes its data and what reads it.
_KINDS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "Tokenizer": (_write_tokenizer, _read_tokenizer),
    "Renderer": (_write_renderer, lambda data: tokenlane.Renderer(**data)),
    "Prompt": (_write_prompt, _read_prompt),
    "FrozenIds": (list, list),
    "Media": (_write_fields, _reader_of(_media_class)),
    "Example": (_write_fields, _reader_of(lambda: tokenlane.Example)),
    "ReplyFormat": (_write_fields, _reader_of(lambda: tokenlane.ReplyFormat)),
    "ModelReport": (_write_fields, _reader_of(lambda: tokenlane.ModelReport)),
    "Sampling": (_write_fields, _reader_of(lambda: tokenlane.Sampling)),
    "Step": (lambda step: step._asdict(), lambda data: tokenlane.Step(**data)),
    "BadWords": (_write_bad_words, _reader_of(lambda: tokenlane.BadWords)),
    "TokenlaneError": (_write_error, _read_error),
    "DropIn": (_write_adapter, _read_adapter),
}
