"""`protect_control_tokens`: transformers runs the template, between our guard's two halves."""

import inspect
from collections.abc import Sequence
from typing import Any

from transformers import TokenizersBackend

from tokenlane.chat.encoding.guard import Guard
from tokenlane.chat.encoding.segments import Caller
from tokenlane.errors import InvalidInput
from tokenlane.integrations.transformers._batch import ENCODE_WITH
from tokenlane.integrations.transformers._snapshot import snapshot_of
from tokenlane.plain import check_strings, plain_copy
from tokenlane.prompt import join_ids

_SIGNATURE = inspect.signature(TokenizersBackend.apply_chat_template)


def protected_arguments(
    host: TokenizersBackend, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments of `apply_chat_template`, with tags in the caller's text."""
    given = dict(_SIGNATURE.bind(host, *args, **kwargs).arguments)
    del given["self"]
    variables = given.pop("kwargs", {})
    if not given.get("tokenize", True) or given.get("return_assistant_tokens_mask"):
        raise InvalidInput(
            "protect_control_tokens needs tokenize=True and no assistant mask, because text "
            "cannot show who wrote a marker.",
            param="protect_control_tokens",
        )
    source = host.get_chat_template(given.get("chat_template"), given.get("tools"))
    loaded = snapshot_of(host).encoder.required()
    chat_format = loaded.chat_format(source)
    guard = chat_format.guard()

    def encode(tagged: str) -> list[int]:
        return list(join_ids(chat_format.encode_tagged(tagged, guard, Caller(loaded.cache, True))))

    given["conversation"] = plain_copy(given["conversation"], "conversation")
    for name, value in (given | variables).items():
        check_strings(value, name)
    if "sanitize_control_tokens" in _SIGNATURE.parameters:
        given["sanitize_control_tokens"] = False
    return {
        **given,
        **{name: guard.value(value) for name, value in variables.items()},
        "conversation": _tagged(given["conversation"], guard),
        "tools": guard.value(given.get("tools")),
        "documents": guard.value(given.get("documents")),
        "tokenizer_kwargs": {**(given.get("tokenizer_kwargs") or {}), ENCODE_WITH: encode},
    }


def _tagged(conversation: object, guard: Guard) -> Sequence[object]:
    if isinstance(conversation, list | tuple):
        if all(isinstance(item, list | tuple) for item in conversation):
            return [_tagged(item, guard) for item in conversation]
        if all(isinstance(item, dict) and type(item.get("role")) is str for item in conversation):
            return guard.messages(list(conversation))
    raise InvalidInput(
        "conversation must be a list of messages that each have a role, or a list of such lists.",
        param="conversation",
    )
