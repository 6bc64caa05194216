"""The engines that have a name, and how each is made from an operator's flags."""

import inspect
from pkgutil import resolve_name
from typing import get_args

from tokenlane.engines.engine import Engine
from tokenlane.errors import EngineError, InvalidInput
from tokenlane.grammar.calls.call_grammar import Notation
from tokenlane.model.load import locate
from tokenlane.model.modalities import folder_modalities

# The engines behind a URL. Each is imported only if it is chosen.
REMOTE_ENGINES = {
    "vllm": "tokenlane.engines.vllm:VllmEngine",
    "sglang": "tokenlane.engines.sglang:SglangEngine",
    "llama.cpp": "tokenlane.engines.llama_cpp:LlamaCppEngine",
}
NAMES = ", ".join(["local", *REMOTE_ENGINES])


def make_engine(
    kind: str, url: str | None, api_key: str | None, source: str, revision: str | None
) -> Engine:
    """`source` and `revision` say where the model's files are."""
    if kind == "local":
        if url:
            raise InvalidInput("--engine local takes no --engine-url. Leave it out.")
        return _local_engine(source, revision)
    if kind in REMOTE_ENGINES:
        if not url:
            raise InvalidInput(f"--engine {kind} needs --engine-url, the address of that server.")
        engine: Engine = resolve_name(REMOTE_ENGINES[kind])(url, api_key)
        return engine
    if ":" not in kind:
        raise InvalidInput(f"There is no engine {kind!r}. Use {NAMES}, or module:Class for yours.")
    return _users_engine(kind, url, api_key)


def takes_api_key(kind: str) -> bool:
    """Whether a user's class has a parameter for the key."""
    try:
        inspect.signature(resolve_name(kind)).bind_partial(api_key="")
    except TypeError:
        return False
    except Exception as error:
        raise _cannot_make(kind, error) from error
    return True


def _local_engine(source: str, revision: str | None) -> Engine:
    from tokenlane.engines.local import LocalEngine
    from tokenlane.engines.local_encoder import LocalEncoder, encoder_task

    folder, _ = locate(source, revision, inspecting=True)
    sees_images = "image" in folder_modalities(folder)
    if not sees_images and (task := encoder_task(folder)):
        return LocalEncoder(source, revision, task)
    return LocalEngine(source, revision, sees_images=sees_images)


def _users_engine(kind: str, url: str | None, api_key: str | None) -> Engine:
    if api_key and not takes_api_key(kind):
        raise InvalidInput(
            f"{kind} has no api_key parameter, so --engine-api-key would be lost. Add one, or "
            "leave the flag out."
        )
    arguments = [url] if url else []
    options = {"api_key": api_key} if api_key else {}
    try:
        engine: Engine = resolve_name(kind)(*arguments, **options)
    except Exception as error:
        raise _cannot_make(kind, error) from error
    for method in ("start", "generate", "close"):
        if not hasattr(engine, method):
            raise EngineError(f"{kind} has no {method} method. Implement tokenlane.Engine.")
    if getattr(engine, "call_grammar", None) not in (None, *get_args(Notation)):
        raise EngineError(f"{kind}.call_grammar must be one of: {', '.join(get_args(Notation))}.")
    return engine


def _cannot_make(kind: str, error: Exception) -> EngineError:
    return EngineError(f"Cannot make the engine {kind}: {error!r}. Check --engine.")
