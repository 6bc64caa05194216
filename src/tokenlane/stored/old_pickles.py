"""Pickles of versions 1 and 2, which name classes and functions by their modules of that time.

`pickle` imports such a module and asks it for the name. So each module that is gone has an empty
one in its place, which finds the name here. A module that is still there needs no entry for as
long as it keeps its class, and the pickles among the tests show when it does not.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import tokenlane
from tokenlane.stored import restore

# The first version whose data `restore` reads. The functions below bring older data to it.
_FIRST_PLAIN = 3

_GONE = (
    "chat.conversation",
    "chat.fitting",
    "chat.images",
    "chat.images.media",
    "chat.prompt",
    "chat.request",
    "constraints",
    "constraints.bad_words",
    "constraints.compiler",
    "constraints.refusals",
    "formats",
    "formats.format",
    "model.hub_cache",
    "model.hub_client",
    "service",
    "service.inspection",
    "tools.inspection",
)
# Classes that only refined a public error.
_ERRORS = {
    "PromptTooLong": "InvalidInput",
    "TooMuchHistory": "InvalidInput",
    "Unsupported": "InvalidInput",
    "_TooComplex": "InvalidInput",
    "HubFailure": "LoadError",
    "Unwritable": "LoadError",
}


def add_old_modules() -> None:
    for name in _GONE:
        module = ModuleType(f"tokenlane.{name}", "Old pickles name this module.")
        vars(module).update(__getattr__=find, __path__=[])
        sys.modules[module.__name__] = module


def find(name: str) -> object:
    """What an old pickle means by a name, whichever module it was in."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    if name == "Media":
        from tokenlane.prompt import Media

        return Media
    public = _ERRORS.get(name, name)
    if public not in tokenlane.__all__:
        raise AttributeError(f"No old pickle of tokenlane's names {name!r}.")
    return getattr(tokenlane, public)


def read_prompt(state: dict[str, Any]) -> Any:
    conversation = state.get("_request")
    data = {
        "ids": state["_runs"],
        "text": state.get("text", ""),
        "media": state.get("media", ()),
        "reply_format": state.get("reply_format"),
        "dropped": state.get("dropped", ()),
        "tools": state.get("tools"),
        "conversation": conversation,
        "sampled": state.get("_sampled", ()),
    }
    return restore("Prompt", _FIRST_PLAIN, data)


def _read_lazy_tokenizer(source: str, revision: str | None, backend: str) -> Any:
    data = {"source": source, "revision": revision, "backend": backend}
    return restore("Tokenizer", _FIRST_PLAIN, data)


def _read_tokenizer(info: dict[str, Any], pipeline: bytes, backend: str) -> Any:
    data = {"info": info, "pipeline": pipeline, "backend": backend}
    return restore("Tokenizer", _FIRST_PLAIN, data)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_load_lazily": _read_lazy_tokenizer,
    "_restore": _read_tokenizer,
    # A prompt's conversation. It is called with its fields as keywords.
    "Request": dict,
    "Conversation": dict,
}
