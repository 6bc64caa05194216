"""From an operator's settings to an engine, and to a model's facts when it has no tokenizer."""

from pkgutil import resolve_name

from tokenlane.engines.engine import Engine
from tokenlane.errors import EngineError, InvalidInput
from tokenlane.model.added_tokens import listed_tokens
from tokenlane.model.gguf.header import read_metadata
from tokenlane.model.gguf.load import gguf_info
from tokenlane.model.info import ModelInfo, read_info
from tokenlane.model.load import holds_gguf, locate, tokenizer_config
from tokenlane.model.modalities import folder_modalities
from tokenlane.service.settings import EngineSettings


def info_without_tokenizer(source: str, revision: str | None) -> ModelInfo:
    folder, file = locate(source, revision, inspecting=True)
    if file and holds_gguf(file):
        return gguf_info(source, read_metadata(file))
    config = tokenizer_config(folder)
    return read_info(source, folder, config, listed_tokens(config))


def make_engine(settings: EngineSettings, source: str, revision: str | None) -> Engine:
    """Each engine is imported only if it is chosen."""
    kind, url = settings.kind, settings.url
    if kind == "local":
        if url:
            raise InvalidInput("--engine local takes no --engine-url. Leave it out.")
        from tokenlane.engines.local import LocalEngine

        folder, _ = locate(source, revision, inspecting=True)
        sees_images = "image" in folder_modalities(folder)
        return LocalEngine(source, revision, sees_images=sees_images)
    if kind in ("vllm", "llama.cpp"):
        if not url:
            raise InvalidInput(f"--engine {kind} needs --engine-url, the address of that server.")
        from tokenlane.engines.llama_cpp import LlamaCppEngine
        from tokenlane.engines.vllm import VllmEngine

        return (VllmEngine if kind == "vllm" else LlamaCppEngine)(url, settings.api_key)
    if ":" not in kind:
        raise InvalidInput(
            f"There is no engine {kind!r}. Use local, vllm, llama.cpp, or module:Class for yours."
        )
    try:
        engine: Engine = resolve_name(kind)(*([url] if url else []))
    except Exception as error:
        raise EngineError(f"Cannot make the engine {kind}: {error!r}. Check --engine.") from error
    for method in ("start", "generate", "close"):
        if not hasattr(engine, method):
            raise EngineError(f"{kind} has no {method} method. Implement tokenlane.Engine.")
    return engine
