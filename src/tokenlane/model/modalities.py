"""What a model takes besides text, and what shows it.

Only an encoder counts. Placeholder ids, processor files and class names all survive when a
conversion drops the encoder. So the names of the tensors are read too, but no tensor is.
"""

import json
import re
from pathlib import Path

from tokenlane.errors import LoadError
from tokenlane.model import layout
from tokenlane.model.files import Config, Folder, ReadAt, is_lfs_pointer, open_ranges
from tokenlane.model.gguf.header import Metadata, read_metadata

# For each modality that was found, the reasons. Those against any other are listed under "text".
Evidence = dict[str, list[str]]

_PART = "(config|cfg|args|tower|encoder|backbone|processor)"
_ENCODER_KEYS = {
    "image": re.compile(rf"(mm_)?(vision|visual|vit|image|img)(_{_PART})+|visual"),
    "audio": re.compile(rf"(mm_)?(audio|speech|sound)(_{_PART})+"),
}
_TENSORS = {
    "image": re.compile(r"vision|visual|image|img|patch_emb|mm_proj|siglip|\b(vit|vpm)(\b|_)"),
    "audio": re.compile(r"audio|speech|sound|whisper|\bapm\b"),
}
_VIDEO_KEYS = re.compile(r"video_(token|placeholder)\w*")
# These describe the input of the whole model, so no tensor is named for them.
_INPUT_KEYS = {"num_channels": "image", "num_mel_bins": "audio"}
# The configs of these model types show no encoder, so they are known by name.
_MODEL_TYPES = {
    **dict.fromkeys(("molmo", "moondream1", "chameleon", "vision-encoder-decoder"), "image"),
    **dict.fromkeys(("wav2vec2", "hubert", "moonshine"), "audio"),
}
_MAX_HEADER_BYTES = 100 * 10**6  # The safetensors format's own limit.
_GGUF_NAMES = {"image": "vision", "audio": "audio"}


def folder_modalities(folder: Folder) -> Evidence:
    config = folder.json(folder.config_name())
    if isinstance(thinker := config.get("thinker_config"), dict):
        config |= thinker
    if config.get("language_model_only") is True:
        return {"text": ["config.json sets language_model_only"]}
    found: Evidence = {"text": []}
    for modality in _ENCODER_KEYS:
        present, reasons = _encoder(modality, config, folder)
        found.setdefault(modality if present else "text", []).extend(reasons)
    for key, modality in _INPUT_KEYS.items():
        if config.get(key):
            found.setdefault(modality, [f"config.json has {key}"])
    if (model_type := str(config.get("model_type"))) in _MODEL_TYPES:
        found.setdefault(_MODEL_TYPES[model_type], [f"the model type is {model_type}"])
    if "image" in found and (signs := _video_signs(config, folder)):
        found["video"] = signs
    return found


def _encoder(modality: str, config: Config, folder: Folder) -> tuple[bool, list[str]]:
    """Whether the model has that encoder, and the reasons for or against."""
    name = folder.config_name()
    keys = list(filter(_ENCODER_KEYS[modality].fullmatch, config))
    reasons = [f"{name} has {key}" for key in keys if config[key]]
    if not reasons:
        return False, [f"{key} is empty in {name}" for key in keys]
    if (listed := _tensor_names(folder)) is None:
        return True, reasons
    file, names = listed
    if tensor := next(filter(_TENSORS[modality].search, names), None):
        return True, [*reasons, f"{file} lists {tensor}"]
    return False, [f"{reasons[0]}, but {file} lists no {modality} tensors"]


def _video_signs(config: Config, folder: Folder) -> list[str]:
    keys = [key for key in filter(_VIDEO_KEYS.fullmatch, config) if config[key] is not None]
    signs = [f"config.json has {key}" for key in keys]
    if folder.has("video_preprocessor_config.json"):
        signs.append("there is a video_preprocessor_config.json")
    if folder.json("processor_config.json").get("video_processor"):
        signs.append("processor_config.json has video_processor")
    return signs


def gguf_modalities(file: Path, metadata: Metadata, folder: Folder) -> Evidence:
    """The encoders are in the file itself, or in a projector file in its folder."""
    sources = {file.name: metadata}
    if projector := layout.projector_of(file.name, folder.names()):
        sources[projector] = read_metadata(folder.path / projector)
    found: Evidence = {"text": []}
    for name, source in sources.items():
        architecture = source.get("general.architecture", str)
        for modality, word in _GGUF_NAMES.items():
            keys = (f"clip.has_{word}_encoder", f"{architecture}.{word}.block_count")
            if key := next(filter(source.values.get, keys), None):
                found.setdefault(modality, [f"{name.removesuffix(layout.HEADER)} has {key}"])
    return found


def _tensor_names(folder: Folder) -> tuple[str, list[str]] | None:
    """The file that lists the tensors, and their names. None if the folder has no such file."""
    for index in layout.WEIGHT_INDEXES:
        if not _is_present(folder.path / index):
            continue
        if isinstance(weight_map := folder.json(index).get("weight_map"), dict) and weight_map:
            return index, list(weight_map)
    if (path := folder.header_of(layout.WEIGHTS)) is None or not _is_present(path):
        return None
    with open_ranges(path) as read:
        header = safetensors_header(read, str(path))
    try:
        return layout.WEIGHTS, [name for name in json.loads(header[8:]) if name != "__metadata__"]
    except (ValueError, RecursionError) as error:
        raise _corrupt(str(path)) from error


def _is_present(path: Path) -> bool:
    """A clone without its large files has pointers in their place, and still has its configs."""
    if not path.is_file():
        return False
    with open_ranges(path) as read:
        return not is_lfs_pointer(read(0, 64))


def safetensors_header(read: ReadAt, origin: str) -> bytes:
    """The start of a safetensors file: a length, and that many bytes of JSON."""
    start = read(0, 9)
    size = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or not 2 <= size <= _MAX_HEADER_BYTES:
        raise _corrupt(origin)
    return start[:8] + read(8, size)


def _corrupt(origin: str) -> LoadError:
    return LoadError(f"{origin} has no valid safetensors header. Download it again.")
