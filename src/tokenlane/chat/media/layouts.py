"""For each family, the text that its processor puts in place of a template's image marker."""

from collections.abc import Callable
from typing import NamedTuple

from tokenlane.chat.media import scaled, tiled
from tokenlane.chat.media.picture import bad_image
from tokenlane.model.files import Config
from tokenlane.model.info import ModelInfo
from tokenlane.model.mistral_files import IMAGE_KEY


class Layout(NamedTuple):
    marker: str
    # Gives the text for one image, from the model's settings and the image's width and height.
    expand: Callable[[Config, int, int], str]


_QWEN = Layout("<|image_pad|>", scaled.qwen)
_PIXTRAL = Layout("[IMG]", scaled.pixtral)
_MISTRAL = Layout("[IMG]", scaled.mistral)
# By the model type in config.json.
LAYOUTS = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), _QWEN),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _QWEN),
    **dict.fromkeys(("idefics3", "smolvlm"), Layout("<image>", tiled.idefics)),
    "gemma3": Layout("<start_of_image>", tiled.gemma_3),
    **dict.fromkeys(("gemma4", "gemma4_unified"), Layout("<|image|>", scaled.gemma_4)),
    **dict.fromkeys(("glm4v", "glm4v_moe", "glm46v"), Layout("<|image|>", scaled.glm)),
    "internvl": Layout("<IMG_CONTEXT>", tiled.internvl),
    "internvl_chat": Layout("<image>", tiled.internvl_chat),
    "llama4": Layout("<|image|>", tiled.llama_4),
    "llava": Layout("<image>", tiled.llava),
    **dict.fromkeys(("mistral3", "pixtral"), _PIXTRAL),
}


def find_layout(info: ModelInfo) -> tuple[Layout, Config] | None:
    """The model's layout and the settings for it, if its family is known."""
    if IMAGE_KEY in info.tokenizer_config and not info.processor_config:
        return _MISTRAL, info.tokenizer_config[IMAGE_KEY]
    layout = LAYOUTS.get(str(info.config.get("model_type")))
    vision = info.config.get("vision_config")
    if isinstance(vision, dict) and vision.get("model_type") == "pixtral":
        layout = _PIXTRAL  # Pixtral 12B calls itself a LLaVA.
    if layout is None:
        return None
    settings = info.config | info.processor_config
    return layout, {key: value for key, value in settings.items() if value is not None}


def layout_of(info: ModelInfo) -> tuple[Layout, Config]:
    if found := find_layout(info):
        return found
    model_type = str(info.config.get("model_type", "unknown"))
    raise bad_image(
        f"cannot be laid out for the model type {model_type!r}. These types are supported: "
        f"{', '.join(LAYOUTS)}"
    )
