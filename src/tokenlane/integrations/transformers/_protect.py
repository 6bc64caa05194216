"""`protect_control_tokens`: transformers runs the template, between our guard's two halves."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

from transformers import TokenizersBackend

from tokenlane.chat.encoding.segments import Caller
from tokenlane.errors import InvalidInput
from tokenlane.integrations.transformers._batch import ENCODE_WITH
from tokenlane.integrations.transformers._snapshot import snapshot_of
from tokenlane.plain import check_strings, plain_copy
from tokenlane.prompt import join_ids

_SIGNATURE = inspect.signature(TokenizersBackend.apply_chat_template)
# These arguments reach the template, and so does any that the method does not name.
_FOR_TEMPLATE = ("tools", "documents")


def named_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of a call of `apply_chat_template`."""
    given = dict(_SIGNATURE.bind(None, *args, **kwargs).arguments)
    del given["self"]
    variables: dict[str, Any] = given.pop("kwargs", {})
    return given | variables


def protected_arguments(
    host: TokenizersBackend, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    given = named_arguments(args, kwargs)
    if not given.get("tokenize", True):
        raise _needs("tokenize=True")
    return Protection(host, given).arguments(given)


class Protection:
    """For one call of `apply_chat_template`. The `exempt` texts keep their control tokens."""

    def __init__(
        self, host: TokenizersBackend, given: dict[str, Any], exempt: Collection[str] = ()
    ) -> None:
        source = host.get_chat_template(given.get("chat_template"), given.get("tools"))
        self._encoder = snapshot_of(host).encoder.required()
        self._chat_format = self._encoder.chat_format(source)
        self._exempt = exempt
        self.guard = self._chat_format.guard()

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """The call's arguments, with tags in the caller's text."""
        if given.get("return_assistant_tokens_mask"):
            raise _needs("no assistant mask")
        given = given | {"conversation": plain_copy(given["conversation"], "conversation")}
        for name, value in given.items():
            check_strings(value, name)
            if name in _FOR_TEMPLATE or name not in _SIGNATURE.parameters:
                given[name] = self.guard.value(value)
        given["conversation"] = self._tagged(given["conversation"])
        if "sanitize_control_tokens" in _SIGNATURE.parameters:
            given["sanitize_control_tokens"] = False
        options = given.get("tokenizer_kwargs") or {}
        return given | {"tokenizer_kwargs": {**options, ENCODE_WITH: self.encode}}

    def encode(self, tagged: str) -> list[int]:
        caller = Caller(self._encoder.cache(), True)
        return list(join_ids(self._chat_format.encode_tagged(tagged, self.guard, caller)))

    def _tagged(self, conversation: object) -> Sequence[object]:
        if isinstance(conversation, list | tuple):
            if all(isinstance(item, list | tuple) for item in conversation):
                return [self._tagged(item) for item in conversation]
            if all(
                isinstance(item, dict) and type(item.get("role")) is str for item in conversation
            ):
                return list(map(self._with_exempt, self.guard.messages(list(conversation))))
        raise InvalidInput(
            "conversation must be a list of messages that each have a role, or a list of such "
            "lists.",
            param="conversation",
        )

    def _with_exempt(self, value: Any) -> Any:
        """A message or a part of one, with the tags taken out of the exempt texts again."""
        if not (self.guard.tag and self._exempt):
            return value
        if isinstance(value, list):
            return list(map(self._with_exempt, value))
        if isinstance(value, dict):
            texts = value.keys() & {"content", "text"}
            return value | {key: self._with_exempt(value[key]) for key in texts}
        if isinstance(value, str) and self.guard.tag in value:
            for text in self._exempt:
                value = value.replace(self.guard.value(text), text)
        return value


def _needs(what: str) -> InvalidInput:
    return InvalidInput(
        f"protect_control_tokens needs {what}, because text cannot show who wrote a marker.",
        param="protect_control_tokens",
    )
