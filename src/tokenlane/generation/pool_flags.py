"""What an operator decides about a pool."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from tokenlane.errors import InvalidInput
from tokenlane.generation.settings import flag, read_json_flag
from tokenlane.pool.keywords import PoolKind, PoolOptions
from tokenlane.pool.pool import DEFAULT_CALL_TIMEOUT, DEFAULT_MAX_QUEUE, DEFAULT_START_TIMEOUT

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
