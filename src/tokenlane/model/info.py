"""What a model's configs say, apart from its tokenizer pipeline."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from tokenlane.errors import LoadError
from tokenlane.model import built_in, layout
from tokenlane.model.added_tokens import named_tokens
from tokenlane.model.files import Config, Folder, read_text
from tokenlane.model.pipeline import AddedToken

_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_target_positions",
)
_TEXT_CONFIG_KEYS = ("thinker_config", "text_config", "llm_config", "llm_cfg", "language_config")
# transformers writes 1e30 for "no limit".
_NO_LIMIT = 10**9


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """Plain JSON values only: a pickled `Tokenizer` stores these fields by name."""

    name: str
    context_length: int | None = None
    end_ids: list[int] = field(default_factory=list)
    # The number of logits, which may be padded beyond the vocabulary.
    logit_width: int | None = None
    # "default" is the template in use unless another is asked for by name.
    chat_templates: dict[str, str] = field(default_factory=dict)
    # The name of our own template, if that is the default because the model has none.
    built_in_template: str | None = None
    named_tokens: dict[str, str] = field(default_factory=dict)
    tokenizer_config: Config = field(default_factory=dict)
    config: Config = field(default_factory=dict)
    generation_config: Config = field(default_factory=dict)
    # The settings of the processor and of its image processor, in one flat mapping.
    processor_config: Config = field(default_factory=dict)
    # The text of each file of sentence-transformers, by name. A fault in one stops no tokenizer.
    sentence_files: dict[str, str] = field(default_factory=dict)


def read_info(
    name: str, folder: Folder, tokenizer_config: Config, added: Iterable[AddedToken]
) -> ModelInfo:
    config = folder.json(folder.config_name())
    generation_config = folder.json("generation_config.json")
    contents = {token.id: token.content for token in added}
    named = named_tokens(tokenizer_config)
    ends = [named.get("eos_token"), *_further_end_tokens(tokenizer_config)]
    eos = [token_id for token_id, content in contents.items() if content in ends]
    # Some models name these tokens only by their ids. A null in the tokenizer's config means none.
    for key in ("bos_token", "eos_token", "pad_token"):
        token_id = text_config(config).get(f"{key}_id")
        if key not in tokenizer_config and type(token_id) is int and token_id in contents:
            named[key] = contents[token_id]
    templates = read_templates(folder, tokenizer_config)
    built_in_name = None
    if not templates and (found := built_in.find_template(config, tokenizer_config)):
        built_in_name, templates["default"] = found
    bulky = ("added_tokens_decoder", "chat_template")
    return ModelInfo(
        name=name,
        context_length=context_length(config, tokenizer_config),
        end_ids=sorted({*eos, *end_ids(config, generation_config)}),
        logit_width=positive_size(text_config(config).get("vocab_size")),
        chat_templates=templates,
        built_in_template=built_in_name,
        named_tokens=named,
        tokenizer_config={k: v for k, v in tokenizer_config.items() if k not in bulky},
        config=config,
        generation_config=generation_config,
        processor_config=read_processor_config(folder),
        sentence_files=read_sentence_files(folder),
    )


def read_sentence_files(folder: Folder) -> dict[str, str]:
    def text_of(name: str) -> str:
        with suppress(LoadError):
            return read_text(folder.path / name)
        return ""

    if not folder.has(layout.SENTENCE_MODULES):
        return {}
    modules = text_of(layout.SENTENCE_MODULES)
    others = {name: text_of(name) for name in layout.sentence_files(modules) if folder.has(name)}
    return {layout.SENTENCE_MODULES: modules, **others}


def _further_end_tokens(tokenizer_config: Config) -> list[object]:
    """A loader lists these for a family whose files do not say what ends a turn."""
    tokens = tokenizer_config.get("end_tokens")
    return tokens if isinstance(tokens, list) else []


def read_processor_config(folder: Folder) -> Config:
    """transformers 5 nests the image processor's settings, and those win over the older file."""
    processor = folder.json("processor_config.json")
    nested = processor.get("image_processor")
    merged = folder.json("preprocessor_config.json") | processor
    merged.pop("chat_template", None)
    return merged | nested if isinstance(nested, dict) else merged


def text_config(config: Config) -> Config:
    """The language model's settings, which multimodal configs nest."""
    merged = dict(config)
    for key in _TEXT_CONFIG_KEYS:
        if isinstance(nested := merged.get(key), dict):
            merged |= {name: value for name, value in nested.items() if value is not None}
    return merged


def context_length(config: Config, tokenizer_config: Config) -> int | None:
    settings = text_config(config)
    stated = positive_size(tokenizer_config.get("model_max_length"))
    lengths = (positive_size(settings.get(key)) for key in _CONTEXT_KEYS)
    length = next(filter(None, lengths), None)
    # RoBERTa and its kin spend two positions on padding.
    if length is None or stated == length - 2:
        return stated
    return max(length, _yarn_length(settings) or 0)


def _yarn_length(settings: Config) -> int | None:
    """Users lengthen a context by adding YaRN to the config, and leave the stated length."""
    rope = settings.get("rope_scaling") or settings.get("rope_parameters")
    if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type")) != "yarn":
        return None
    original = positive_size(rope.get("original_max_position_embeddings"))
    factor = rope.get("factor")
    if original and isinstance(factor, int | float) and 0 < factor < _NO_LIMIT:
        return positive_size(int(original * factor))
    return None


def end_ids(config: Config, generation_config: Config) -> list[int]:
    """The `eos_token_id` of the first config that has one. It is one id or a list."""
    for settings in (generation_config, config, text_config(config)):
        if (stated := settings.get("eos_token_id")) is not None:
            ids = stated if isinstance(stated, list) else [stated]
            if not all(type(token_id) is int for token_id in ids):
                raise LoadError(
                    f'The model\'s "eos_token_id" is {stated!r:.60}, but must be a whole number or '
                    "a list of them. Correct it in generation_config.json or config.json."
                )
            # Some configs write -1 for none.
            return [token_id for token_id in ids if token_id >= 0]
    return []


def read_templates(folder: Folder, tokenizer_config: Config) -> dict[str, str]:
    """Templates by name. The newer a place to keep one, the later it is read, so it wins."""
    templates: dict[str, str] = {}
    for config in (
        tokenizer_config,
        folder.json("processor_config.json"),
        folder.json("chat_template.json"),
    ):
        templates |= templates_by_name(config.get("chat_template"))
    if folder.has("chat_template.jinja"):
        templates |= templates_by_name(read_text(folder.path / "chat_template.jinja"))
    for path in sorted(folder.path.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = read_text(path)
    return templates


def templates_by_name(entry: object) -> dict[str, str]:
    """A `chat_template` entry is one template, a list of named ones or a mapping."""
    if not entry:
        return {}
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        entry = {str(item.get("name")): item.get("template") for item in entry}
    templates: Config = entry if isinstance(entry, dict) else {"default": entry}
    if not all(isinstance(source, str) for source in templates.values()):
        raise LoadError(
            'The model\'s "chat_template" must be a string, or a list of objects with a "name" '
            'and a "template". Download its files again.'
        )
    # Converters copy a template file's byte order mark into the string.
    return {name: source.removeprefix("\ufeff") for name, source in templates.items()}


def positive_size(value: object) -> int | None:
    return value if type(value) is int and 0 < value < _NO_LIMIT else None
