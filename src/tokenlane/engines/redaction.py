"""Keeping an engine's address and key out of errors, which reach callers and the log.

Our own messages name neither. What others wrote passes through here before it is quoted: an
engine's answer, the system's reason for a failed connection, or the error of a user's class.
"""

import json
import logging
import re
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from tokenlane.engines.engine import Sampling, Sink, Steps
from tokenlane.errors import EngineError, TokenlaneError
from tokenlane.prompt import Prompt

# A shorter secret, or a host named "engine", is hidden only where it is a whole word.
_LONG_CHARS = 8
# An address that a name was resolved to: as Python writes a socket's, in IPv4, or in IPv6.
_ADDRESSES = (
    r"\('[^']*'(?:, \d+)+\)",
    r"\b\d{1,3}(?:\.\d{1,3}){3}\b",
    r"\[[\da-f]*:[\da-f]*:[\da-f:]*\]",
)
_log = logging.getLogger("tokenlane")


class Redactor:
    def __init__(self, url: str | None, api_key: str | None) -> None:
        secrets = {form for text in (api_key, *_parts(url or "")) if text for form in _forms(text)}
        patterns = [_pattern(text) for text in sorted(secrets, key=len, reverse=True)]
        self._secret = re.compile(rf"(?:{'|'.join([*patterns, *_ADDRESSES])})(?::\d+)?", re.I)

    def __call__(self, text: str) -> str:
        """Call it before a text is cut short, or half of a secret could stay."""
        return self._secret.sub("[hidden]", text)


class RedactedEngine:
    """It stands for a user's engine, and differs only in the errors that its methods raise."""

    def __init__(self, engine: object, redact: Redactor) -> None:
        self._engine = engine
        self._redact = redact

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._engine, name)
        return partial(self._call, value) if callable(value) else value

    async def push_steps(self, prompt: Prompt, sampling: Sampling, sink: Sink) -> None:
        """What `sink` raises is not the engine's, and stays as it is."""
        await sink.put_all(self.generate(prompt, sampling))

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._errors():
            result = method(*args, **kwargs)
        if isinstance(result, AsyncGenerator):
            return self._steps(result)
        return self._awaited(result) if isinstance(result, Awaitable) else result

    async def _awaited(self, result: Awaitable[Any]) -> Any:
        with self._errors():
            return await result

    async def _steps(self, steps: Steps) -> Steps:
        with self._errors():
            async with aclosing(steps):
                async for step in steps:
                    yield step

    @contextmanager
    def _errors(self) -> Iterator[None]:
        redact = self._redact
        try:
            yield
        except TokenlaneError as error:
            error.args = (redact(str(error)),)
            raise error from None
        except Exception as error:
            _log.error("The engine failed.\n%s", redact(traceback.format_exc().rstrip()))
            cause = redact(repr(error))[:300]
            raise EngineError(f"The engine failed: {cause}. The server's log has more.") from None


def _parts(url: str) -> list[str | None]:
    """Any part of an address may be a credential. A user's class may take one that is no URL."""
    with suppress(ValueError):
        parts = urlsplit(url)
        path = parts.path.rstrip("/").removesuffix("/v1").strip("/")
        values = [value for _, value in parse_qsl(parts.query)]
        return [url, parts.hostname, parts.username, parts.password, path, *values]
    return [url]


def _forms(text: str) -> set[str]:
    """As it is, and as a URL or JSON would hold it."""
    in_json = json.dumps(text)[1:-1]
    return {text, unquote(text), quote(text, safe=""), in_json, in_json.replace("/", r"\/")}


def _pattern(secret: str) -> str:
    escaped = re.escape(secret)
    return escaped if len(secret) >= _LONG_CHARS else rf"(?<!\w){escaped}(?!\w)"
