"""For each family, the text that its processor puts in place of a template's image marker."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenlane.chat.media.picture import bad_image
from tokenlane.model.info import ModelInfo

Settings = dict[str, Any]


class Layout(NamedTuple):
    marker: str
    # Gives the text for one image, from the model's settings and the image's width and height.
    expand: Callable[[Settings, int, int], str]


def _qwen(settings: Settings, width: int, height: int) -> str:
    """A token for each square cell, after scaling the area into the model's range."""
    if max(width, height) > 200 * min(width, height):
        raise bad_image("is over 200 times as long as it is wide, which this model cannot take")
    cell = settings.get("patch_size", 14) * settings.get("merge_size", 2)
    size = settings.get("size", {})
    least = settings.get("min_pixels") or size.get("shortest_edge") or 56 * 56
    most = settings.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280
    cells = [round(side / cell) for side in (width, height)]
    if math.prod(cells) * cell**2 > most:
        shrink = math.sqrt(width * height / most)
        cells = [max(1, math.floor(side / shrink / cell)) for side in (width, height)]
    elif math.prod(cells) * cell**2 < least:
        grow = math.sqrt(least / (width * height))
        cells = [math.ceil(side * grow / cell) for side in (width, height)]
    return "<|image_pad|>" * math.prod(cells)


def _idefics(settings: Settings, width: int, height: int) -> str:
    """A grid of tiles, row by row, and then the whole image."""
    fence = "<fake_token_around_image>"
    tile = "<image>" * settings.get("image_seq_len", 169)
    whole = f"{fence}<global-img>{tile}{fence}"
    columns, rows = _idefics_grid(settings, width, height)
    if columns == rows == 1:
        return whole
    lines = [
        "".join(f"{fence}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
        for row in range(rows)
    ]
    return "\n".join([*lines, "", whole])


def _idefics_grid(settings: Settings, width: int, height: int) -> tuple[int, int]:
    """How many columns and rows of tiles the processor cuts an image into."""
    if not settings.get("do_image_splitting", True):
        return 1, 1

    def scaled(long_side: int) -> int:
        # The same float operations as the processor's, as their rounding decides tile edges.
        return int(long_side / (width / height) if wide else long_side * (width / height))

    def oriented(long_side: int, short_side: int) -> tuple[int, int]:
        return (long_side, short_side) if wide else (short_side, long_side)

    wide = width >= height
    if settings.get("do_resize", True):
        longest = settings.get("size", {}).get("longest_edge", 4 * 364)
        even_side = scaled(longest) + scaled(longest) % 2
        width, height = oriented(longest, max(even_side, 1))
        if longest > 4096:
            width, height = oriented(4096, max(scaled(4096), 1))
        wide = width >= height
    tile = settings.get("max_image_size", {}).get("longest_edge", 364)
    along = math.ceil(max(width, height) / tile)
    return oriented(along, max(math.ceil(scaled(along * tile) / tile), 1))


def _gemma(settings: Settings, width: int, height: int) -> str:
    if settings.get("do_pan_and_scan"):
        raise bad_image("cannot be laid out: do_pan_and_scan is not supported. Turn it off")
    count = settings.get("image_seq_length") or settings.get("mm_tokens_per_image", 256)
    return f"\n\n<start_of_image>{'<image_soft_token>' * count}<end_of_image>\n\n"


def _llava(settings: Settings, width: int, height: int) -> str:
    """One token for each patch of a square crop, and maybe one for the whole."""
    vision = settings.get("vision_config", {})
    if vision.get("model_type", "clip_vision_model") != "clip_vision_model":
        raise bad_image("cannot be laid out: only LLaVA with a CLIP encoder is supported")
    patches: int = vision.get("image_size", 336) // vision.get("patch_size", 14)
    count = patches**2
    if settings.get("vision_feature_select_strategy") == "full":
        count += 1
    return "<image>" * count


_QWEN = Layout("<|image_pad|>", _qwen)
LAYOUTS = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), _QWEN),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _QWEN),
    **dict.fromkeys(("idefics3", "smolvlm"), Layout("<image>", _idefics)),
    "gemma3": Layout("<start_of_image>", _gemma),
    "llava": Layout("<image>", _llava),
}


def layout_of(info: ModelInfo) -> tuple[Layout, Settings]:
    model_type = str(info.config.get("model_type", "unknown"))
    if model_type not in LAYOUTS:
        raise bad_image(
            f"cannot be laid out for the model type {model_type!r}. These types are supported: "
            f"{', '.join(LAYOUTS)}"
        )
    settings = info.config | info.processor_config
    return LAYOUTS[model_type], {key: value for key, value in settings.items() if value is not None}
