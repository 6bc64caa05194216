"""The flags that several commands share, and how a dataclass's fields become flags."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, fields, is_dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

from tokenlane.errors import InvalidInput
from tokenlane.generation.settings import CHAT_TEMPLATE_HELP, REVISION_HELP, flag, read_json_flag
from tokenlane.pool.keywords import PoolKind, PoolOptions
from tokenlane.pool.pool import DEFAULT_CALL_TIMEOUT, DEFAULT_MAX_QUEUE, DEFAULT_START_TIMEOUT

ModelArgument = Annotated[
    str, Argument(help="A hub id, a folder, a tokenizer's file or a GGUF file.")
]
Revision = Annotated[str | None, Option(help=REVISION_HELP)]
ChatTemplate = Annotated[str | None, Option(help=CHAT_TEMPLATE_HELP)]
File = Annotated[Path | None, Option("--file", "-f", help="Read this file, not standard input.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

# The headings of the help, in their order.
_PANELS = (None, "Model", "HTTP", "Trust", "TLS", "Engine", "Training", "Pool")
_pool = partial(flag, panel="Pool")


@dataclass(frozen=True, kw_only=True)
class PoolFlags:
    """The flags are spelled as vLLM's, and the fields as the keywords of `TokenizerPool`."""

    kind: PoolKind | None = _pool(
        None, "--tokenizer-pool-type", help="Where work runs. Threads, unless a Ray flag is given."
    )
    size: int | None = _pool(
        None,
        "--tokenizer-pool-size",
        "--renderer-num-workers",
        min=0,
        help="Workers; 0 runs inline. By default one a core, up to 8.",
    )
    actor_options: Mapping[str, Any] | None = _pool(
        None,
        "--tokenizer-pool-extra-config",
        read=partial(read_json_flag, kind=dict[str, Any], example='{"runtime_env": {}}'),
        help="Ray actor options, as a JSON object.",
    )
    ray_address: str | None = _pool(
        None, help="The Ray cluster to join. Without one, a local one is started."
    )

    def keywords(self) -> PoolOptions:
        wants_ray = self.actor_options is not None or self.ray_address is not None
        kind = self.kind or ("ray" if wants_ray else "thread")
        if wants_ray and kind != "ray":
            name = "--ray-address" if self.ray_address else "--tokenizer-pool-extra-config"
            raise InvalidInput(
                f"{name} is for Ray, but --tokenizer-pool-type is {kind}. Leave one of them out."
            )
        return cast(PoolOptions, vars(self) | {"kind": kind})


@dataclass(frozen=True, kw_only=True)
class DoctorPoolFlags(PoolFlags):
    start_timeout: float = _pool(
        DEFAULT_START_TIMEOUT,
        "--tokenizer-pool-start-timeout",
        min=0.001,
        help="The seconds a worker has to start.",
    )


@dataclass(frozen=True, kw_only=True)
class ServePoolFlags(DoctorPoolFlags):
    call_timeout: float = _pool(
        DEFAULT_CALL_TIMEOUT,
        "--tokenizer-pool-call-timeout",
        min=0.001,
        help="The seconds of silence after which a worker is replaced.",
    )
    max_queue: int = _pool(
        DEFAULT_MAX_QUEUE, min=1, help="With this many requests waiting, the next gets a 503."
    )


def with_dataclass_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer takes a command's flags from its signature, and knows no dataclasses.

    So this gives it a signature in which each dataclass is replaced by its `flag` fields. The
    dataclass must be the parameter's default, whose values become the defaults of the flags.
    """
    plain: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(parameter.default):
            groups[parameter.name] = parameter.default
        else:
            plain.append(parameter)

    @wraps(command)
    def call(**typed: Any) -> None:
        for name, group in groups.items():
            values = {each.name: _read(each, typed.pop(each.name)) for each in _flags_of(group)}
            typed[name] = type(group)(**values)
        command(**typed)

    flags = [(each, group) for group in groups.values() for each in _flags_of(group)]
    flags.sort(key=lambda pair: _PANELS.index(pair[0].metadata["details"]["rich_help_panel"]))
    parameters = plain + [_parameter(each, getattr(group, each.name)) for each, group in flags]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def _flags_of(group: Any) -> list[Field[Any]]:
    return [each for each in fields(group) if each.metadata]


def _names(declared: Field[Any]) -> Any:
    return declared.metadata["names"] or ["--" + declared.name.replace("_", "-")]


def _parameter(declared: Field[Any], default: object) -> inspect.Parameter:
    typed_as: Any = declared.type
    details = declared.metadata["details"]
    if typed_as == tuple[str, ...]:
        typed_as, default = list[str] | None, None
    elif typed_as == Mapping[str, Any] | None:
        typed_as = str | None
        details = details | {"metavar": "JSON"}
    annotation = Annotated[typed_as, Option(*_names(declared), **details)]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(declared.name, keyword, default=default, annotation=annotation)


def _read(declared: Field[Any], typed: Any) -> object:
    if declared.type == tuple[str, ...]:
        typed = tuple(typed or ())
    read = declared.metadata["read"]
    if read is None or typed is None:
        return typed
    try:
        return read(typed)
    except InvalidInput as error:
        raise InvalidInput(f"{_names(declared)[0]}: {error}") from None
