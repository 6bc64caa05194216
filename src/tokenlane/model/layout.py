"""Which of a model's files matter. Folders and hub repositories follow the same rules."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

import msgspec

from tokenlane.errors import LoadError

CONFIGS = (
    "config.json",
    "params.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "processor_config.json",
    "preprocessor_config.json",
    "chat_template.json",
    "chat_template.jinja",
)
NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[\w.-]+\.jinja")
WEIGHT_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
# sentence-transformers lists a model's modules in the first, and its prompts in the second.
SENTENCE_MODULES = "modules.json"
SENTENCE_SETTINGS = "config_sentence_transformers.json"
# Of these, the first that a model has holds the settings of its transformer.
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
WEIGHTS = "model.safetensors"
# In the hub cache, the metadata of a large file that was not downloaded has its name plus this.
HEADER = ".header"

# Projectors, importance matrices, the later parts of a split file, and hidden files.
_NOT_A_MODEL = re.compile(r"mmproj|^imatrix|imatrix\.gguf|-(?!00001)\d{5}-of-\d{5}\.gguf|^\.", re.I)
# A small model that guesses tokens ahead for the main one.
_DRAFT = re.compile(r"^(mtp|draft)[-_]|(^|[-_.])(eagle3|dflash)[-_.]", re.I)
_FROM_QUANTIZATION_ON = re.compile(
    r"(^|[-._])((UD|i1)-)?([IT]?Q\d|B?FP?(8|16|32)|MXFP4|NVFP4|00001-of-|gguf).*", re.I
)
_MODULE_CONFIG = re.compile(r"\w[\w.-]*/config\.json")


class Module(msgspec.Struct):
    """An entry of modules.json."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The library's own classes have moved between its releases, so they go by name alone."""
        is_own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_own else self.type

    @property
    def config_file(self) -> str:
        return f"{self.path}/config.json"


def sentence_files(modules_json: str) -> list[str]:
    """The files with the settings of a model that has this modules.json. It may lack any."""
    try:
        modules = msgspec.json.decode(modules_json, type=list[Module])
    except (ValueError, RecursionError):
        modules = []
    configs = filter(_MODULE_CONFIG.fullmatch, (module.config_file for module in modules))
    return [SENTENCE_SETTINGS, *TRANSFORMER_SETTINGS, *configs]


def only_gguf_model(names: Collection[str]) -> str | None:
    """The GGUF file to load from among these, if there is one."""
    models = gguf_models(names)
    if len(models) > 1:
        raise LoadError(
            f"There are GGUF files of several models ({', '.join(models[:3])}). "
            "Add the name of one to the path or the hub id, after a slash."
        )
    return models[0] if models else None


def gguf_models(names: Collection[str]) -> list[str]:
    """One file for each model. Its quantizations share a tokenizer, so any of them will do."""
    by_model: dict[str, str] = {}
    models = [name for name in _ggufs(names) if not _NOT_A_MODEL.search(PurePosixPath(name).name)]
    main_models = [name for name in models if not _DRAFT.search(PurePosixPath(name).name)]
    for name in main_models or models:
        by_model.setdefault(_stem(name), name)
    return list(by_model.values())


def projector_of(model: str, names: Collection[str]) -> str | None:
    """The file with a GGUF model's encoders. Among several models, it must bear its name."""
    stems = {_stem(model), ""} if len(gguf_models(names)) == 1 else {_stem(model)}
    return next((n for n in _ggufs(names) if "mmproj" in n.lower() and _stem(n) in stems), None)


def _stem(name: str) -> str:
    """A GGUF file's name without its quantization, its part number and the word mmproj."""
    name = re.sub(r"^mmproj(-model)?[-._]|[-._]mmproj", "", PurePosixPath(name).name.lower())
    return _FROM_QUANTIZATION_ON.sub("", name)


def is_quantization(folder_name: str) -> bool:
    """Repositories keep a split file in a folder such as Q4_K_M."""
    return any(map(str.isdigit, folder_name)) and not _stem(folder_name)


def is_gguf(name: str) -> bool:
    return name.removesuffix(HEADER).lower().endswith(".gguf")


def _ggufs(names: Collection[str]) -> list[str]:
    return sorted(filter(is_gguf, names))
