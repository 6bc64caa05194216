"""From `serve`'s flags to the parts of a server, whether they were typed or given as keywords."""

import dataclasses
import json
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import msgspec

from tokenlane.chat.renderer import Renderer, chat_format_of
from tokenlane.engines.table import NAMES
from tokenlane.errors import InvalidInput
from tokenlane.generation.parser_names import format_for_parsers
from tokenlane.generation.pool_flags import ServePoolFlags
from tokenlane.generation.settings import Settings, flag_names, flags_of, template_source
from tokenlane.pool.pool import TokenizerPool
from tokenlane.server.settings import HttpSettings
from tokenlane.tokenizer.tokenizer import Tokenizer

# These flags are about a socket or a process, which a program that mounts the routes has itself.
_FOR_A_SERVER_ONLY = (
    *("host", "port", "api_server_count", "keep_alive_timeout", "shutdown_timeout", "log_level"),
    *("ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_ca_certs", "ssl_ciphers"),
)


class ServerParts(NamedTuple):
    """All that a server needs. It pickles whole, so no process reads the model's files again."""

    renderer: Renderer | None
    pool: TokenizerPool | None
    settings: Settings
    http: HttpSettings


def load_parts(
    model: str, http: HttpSettings, settings: Settings, pool_flags: ServePoolFlags
) -> ServerParts:
    if settings.engine_kind is None and (settings.engine_url or settings.skip_tokenizer_init):
        flag = "--engine-url" if settings.engine_url else "--skip-tokenizer-init"
        raise InvalidInput(f"{flag} needs --engine. There are: {NAMES}.")
    names = settings.model_names or (model,)
    settings = dataclasses.replace(settings, source=model, model_names=names)
    pool_keywords = pool_flags.keywords()
    if settings.skip_tokenizer_init:
        return ServerParts(None, None, settings, http)
    renderer = _renderer(model, settings)
    return ServerParts(renderer, TokenizerPool(renderer, **pool_keywords), settings, http)


def read_keywords(keywords: Mapping[str, Any]) -> tuple[HttpSettings, Settings, ServePoolFlags]:
    """A keyword is a flag's name, as `max_model_len` is that of --max-model-len."""
    left = dict(keywords)
    groups = _group(HttpSettings, left), _group(Settings, left), _group(ServePoolFlags, left)
    for name in left:
        flag = "--" + name.replace("_", "-")
        raise InvalidInput(f"`tokenlane serve` has no flag {flag}. Leave {name} out.", param=name)
    return groups


def _renderer(model: str, settings: Settings) -> Renderer:
    make = partial(
        Renderer,
        Tokenizer.load(model, revision=settings.revision),
        chat_template=template_source(settings.chat_template),
        cache_bytes=settings.segment_cache_mib << 20,
    )
    renderer = make(reply_format=settings.reply_format)
    if named := format_for_parsers(renderer, settings):
        renderer = make(reply_format=named)
    if settings.chat_template is not None:
        chat_format_of(renderer, None, has_tools=False)  # A bad template ends start-up.
    return renderer


def _group(kind: Any, keywords: dict[str, Any]) -> Any:
    """A dataclass of flags. The keywords that it takes are removed."""
    values = {}
    for declared in flags_of(kind):
        read = declared.metadata["read"]
        if read and declared.default == ():
            values[declared.name] = read(())  # As on the command line, a key may be in a variable.
        for flag in flag_names(declared):
            name = flag.lstrip("-").replace("-", "_")
            if (value := keywords.pop(name, None)) is None:
                continue
            if declared.name in _FOR_A_SERVER_ONLY:
                raise InvalidInput(
                    f"{name} is for a server, and a ChatModel starts none. Leave it out, and set "
                    "it on whatever runs `asgi()`.",
                    param=name,
                )
            try:
                values[declared.name] = _value(declared, value)
            except (TypeError, ValueError) as error:
                raise InvalidInput(f"{name} is not valid: {error}", param=name) from None
    return kind(**values)


def _value(declared: dataclasses.Field[Any], given: Any) -> Any:
    """The field's value. It is checked as what is typed would be."""
    kind: Any = declared.type
    details = declared.metadata["details"]
    read = declared.metadata["read"] or (lambda value: value)
    if hasattr(given, "__fspath__"):
        given = given.__fspath__()
    if kind == Mapping[str, Any] | None:
        return read(given if isinstance(given, str) else json.dumps(given))
    if details.get("parser") is str:
        return read(str(given))
    if get_origin(kind) is tuple and isinstance(given, str):
        given = (given,)
    if "min" in details:
        number = next(iter(get_args(kind)), kind)
        kind = Annotated[number, msgspec.Meta(ge=details["min"], le=details.get("max"))]
    return read(msgspec.convert(given, kind))
