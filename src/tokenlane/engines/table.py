"""The engines that have a name, and how each is made from an operator's flags."""

from pkgutil import resolve_name
from types import new_class
from typing import get_args

from tokenlane.engines.engine import BaseEngine, Engine, Notation
from tokenlane.errors import EngineError, InvalidInput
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
    kind: str,
    url: str | None,
    api_key: str | None,
    source: str,
    revision: str | None,
    trusts_vocabulary: bool = False,
) -> BaseEngine:
    """`source` and `revision` say where the model's files are."""
    if kind == "local":
        if url:
            raise InvalidInput("--engine local takes no --engine-url. Leave it out.")
        return _local_engine(source, revision)
    if kind in REMOTE_ENGINES:
        if not url:
            raise InvalidInput(f"--engine {kind} needs --engine-url, the address of that server.")
        engine: BaseEngine = resolve_name(REMOTE_ENGINES[kind])(url, api_key, trusts_vocabulary)
        return engine
    if ":" not in kind:
        raise InvalidInput(f"There is no engine {kind!r}. Use {NAMES}, or module:Class for yours.")
    return _users_engine(kind, url, api_key)


def _local_engine(source: str, revision: str | None) -> BaseEngine:
    from tokenlane.engines.local import LocalEngine
    from tokenlane.engines.local_encoder import LocalEncoder, encoder_task

    folder, _ = locate(source, revision, inspecting=True)
    sees_images = "image" in folder_modalities(folder)
    if not sees_images and (task := encoder_task(folder)):
        return LocalEncoder(source, revision, task)
    return LocalEngine(source, revision, sees_images=sees_images)


def _users_engine(kind: str, url: str | None, api_key: str | None) -> BaseEngine:
    """The class gets `BaseEngine` as its last base, so it need declare only what differs."""
    arguments = [url] if url else []
    options = {"api_key": api_key} if api_key else {}
    try:
        plain = resolve_name(kind)
        if not issubclass(plain, Engine):
            raise TypeError("it needs the methods start, generate and close of tokenlane.Engine")
        engine: BaseEngine = new_class(plain.__name__, (plain, BaseEngine))(*arguments, **options)
    except Exception as error:
        raise EngineError(
            f"Cannot make the engine {kind}: {error!r}. Check --engine. The class is given "
            "--engine-url if there is one, and --engine-api-key as api_key."
        ) from error
    if engine.call_grammar not in get_args(Notation):
        raise EngineError(f"{kind}.call_grammar must be one of: {', '.join(get_args(Notation))}.")
    return engine
