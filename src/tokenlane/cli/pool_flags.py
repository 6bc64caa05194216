"""The flags that choose a pool, as vLLM spelled them."""

import json
from typing import Annotated, Any

from typer import Option

from tokenlane.errors import InvalidInput
from tokenlane.pool.options import Kind, PoolOptions


def _flag(*names: str, **settings: Any) -> Any:
    return Option(*names, rich_help_panel="Pool", **settings)


PoolType = Annotated[
    Kind | None,
    _flag("--tokenizer-pool-type", help="Where work runs. Threads, unless a Ray flag is given."),
]
PoolSize = Annotated[
    int | None,
    _flag(
        "--tokenizer-pool-size",
        "--renderer-num-workers",
        min=0,
        help="Workers; 0 runs inline. By default one a core, up to 8.",
    ),
]
ExtraConfig = Annotated[
    str | None,
    _flag("--tokenizer-pool-extra-config", help="Ray actor options, as a JSON object."),
]
RayAddress = Annotated[
    str | None,
    _flag("--ray-address", help="The Ray cluster to join. Without one, a local one is started."),
]
StartTimeout = Annotated[
    float,
    _flag("--tokenizer-pool-start-timeout", min=0.001, help="The seconds a worker has to start."),
]
CallTimeout = Annotated[
    float,
    _flag(
        "--tokenizer-pool-call-timeout",
        min=0.001,
        help="The seconds of silence after which a worker is replaced.",
    ),
]
MaxQueue = Annotated[
    int, _flag("--max-queue", min=1, help="With this many requests waiting, the next gets a 503.")
]


def pool_options(
    kind: Kind | None, size: int | None, extra_config: str | None, ray_address: str | None
) -> PoolOptions:
    ray_flags = {"--tokenizer-pool-extra-config": extra_config, "--ray-address": ray_address}
    for flag, value in ray_flags.items():
        if value is None:
            continue
        kind = kind or "ray"
        if kind != "ray":
            raise InvalidInput(
                f"{flag} is for Ray, but --tokenizer-pool-type is {kind}. Leave one of them out."
            )
    return {
        "kind": kind or "thread",
        "size": size,
        "ray_address": ray_address,
        "actor_options": None if extra_config is None else _json_object(extra_config),
    }


def _json_object(text: str) -> dict[str, object]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
        cause = f"{text:.40} is not an object"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InvalidInput(
        "--tokenizer-pool-extra-config must be a JSON object, such as "
        f"'{{\"runtime_env\": {{}}}}' ({cause})."
    )
