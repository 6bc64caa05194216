"""From a loaded transformers tokenizer to a `Model`, without importing transformers."""

from pathlib import Path
from typing import Any

from tokenlane.errors import LoadError
from tokenlane.model import built_in
from tokenlane.model.added_tokens import named_tokens
from tokenlane.model.files import Folder
from tokenlane.model.info import (
    ModelInfo,
    context_length,
    end_ids,
    read_processor_config,
    templates_by_name,
    text_config,
)
from tokenlane.model.load import Model
from tokenlane.model.pipeline import parse_pipeline


def adopt_model(host: Any) -> Model:
    """The object's own pipeline and templates, as they are now."""
    backend = getattr(host, "backend_tokenizer", None)
    if backend is None:
        raise LoadError(
            f"{type(host).__name__} is not a transformers tokenizer backed by the tokenizers "
            "library. Pass what AutoTokenizer.from_pretrained returns, or use Tokenizer.load."
        )
    name = str(host.name_or_path)
    # The object does not know the end-of-turn ids or the context length; its folder does.
    folder = _folder_of(name)
    config = folder.json("config.json") if folder else {}
    generation_config = folder.json("generation_config.json") if folder else {}
    settings = {"tokenizer_class": type(host).__name__, "model_max_length": host.model_max_length}
    if response_template := getattr(host, "response_template", None):
        settings["response_template"] = response_template
    templates = templates_by_name(host.chat_template)
    built_in_name = None
    if not templates and (found := built_in.find_template(config, {})):
        built_in_name, templates["default"] = found
    info = ModelInfo(
        name=name,
        context_length=context_length(config, settings),
        end_ids=sorted({host.eos_token_id, *end_ids(config, generation_config)} - {None}),
        logit_width=text_config(config).get("vocab_size"),
        chat_templates=templates,
        built_in_template=built_in_name,
        named_tokens=named_tokens(host.special_tokens_map),
        tokenizer_config=settings,
        config=config,
        generation_config=generation_config,
        processor_config=read_processor_config(folder) if folder else {},
    )
    return Model(info, parse_pipeline(backend.to_str(), f"The pipeline of {type(host).__name__}"))


def _folder_of(name: str) -> Folder | None:
    if not name:
        return None
    if Path(name).is_dir():
        return Folder(Path(name))
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, "tokenizer_config.json")
    except ValueError:  # A folder that is gone does not read as a hub id.
        return None
    return Folder(Path(cached).parent) if isinstance(cached, str) else None
