"""The families that scale an image whole, and give it a token for each cell of a grid."""

import math

from tokenlane.chat.media.picture import bad_image
from tokenlane.model.files import Config


def qwen(settings: Config, width: int, height: int) -> str:
    cell = settings.get("patch_size", 14) * settings.get("merge_size", 2)
    size = settings.get("size", {})
    least = settings.get("min_pixels") or size.get("shortest_edge") or 56 * 56
    most = settings.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280
    return "<|image_pad|>" * _cells_in_range(width, height, cell, least, most)


def glm(settings: Config, width: int, height: int) -> str:
    """As Qwen, but a side is first grown to one cell, and an image counts as several frames."""
    cell = settings.get("patch_size", 14) * settings.get("merge_size", 2)
    if min(width, height) < cell:
        grow = cell / min(width, height)
        width = int(width * grow)
        height = int(height * grow)
    size = settings.get("size", {})
    frames = settings.get("temporal_patch_size", 2)
    least = size.get("shortest_edge", 112 * 112) / frames
    most = size.get("longest_edge", 28 * 28 * 15000) / frames
    return "<|image|>" * _cells_in_range(width, height, cell, least, most)


def _cells_in_range(width: int, height: int, cell: int, least: float, most: float) -> int:
    """How many square cells an image has, once its area is scaled into the model's range."""
    if max(width, height) > 200 * min(width, height):
        raise bad_image("is over 200 times as long as it is wide, which this model cannot take")
    cells = [round(side / cell) for side in (width, height)]
    if math.prod(cells) * cell**2 > most:
        shrink = math.sqrt(width * height / most)
        cells = [max(1, math.floor(side / shrink / cell)) for side in (width, height)]
    elif math.prod(cells) * cell**2 < least:
        grow = math.sqrt(least / (width * height))
        cells = [math.ceil(side * grow / cell) for side in (width, height)]
    return math.prod(cells)


def gemma_4(settings: Config, width: int, height: int) -> str:
    """Every image is scaled, up or down, to nearly fill a fixed number of tokens."""
    most = settings.get("max_soft_tokens", 280)
    cell = settings.get("patch_size", 16) * settings.get("pooling_kernel_size", 3)
    scale = math.sqrt(most * cell**2 / (width * height))
    count = math.floor(scale * width / cell) * math.floor(scale * height / cell)
    if count == 0:
        # The short side is under one cell, so the image becomes a single row.
        count = min(max(width, height) // min(width, height), most)
    return f"<|image>{'<|image|>' * count}<image|>"


def pixtral(settings: Config, width: int, height: int) -> str:
    """Pixtral and Mistral 3 as transformers runs them. It rounds a scaled side down."""
    vision = settings.get("vision_config", {})
    patch = settings.get("patch_size") or vision.get("patch_size", 16)
    if isinstance(patch, dict):
        patch = patch["height"]
    longest = settings.get("size", {}).get("longest_edge") or vision.get("image_size", 1024)
    shrink = max(width / longest, height / longest, 1)
    sides = [math.floor(side / shrink) for side in (width, height)]
    if 0 in sides:
        raise bad_image(f"is over {longest} times as long as it is wide, which is too thin")
    return _rows_of_cells(sides, patch * settings.get("spatial_merge_size", 1))


def mistral(settings: Config, width: int, height: int) -> str:
    """The same models as mistral-common runs them. It rounds a scaled side to the nearest."""
    longest = settings["max_image_size"]
    shrink = max(width / longest, height / longest, 1)
    sides = [max(round(side / shrink), 1) for side in (width, height)]
    return _rows_of_cells(sides, settings["image_patch_size"] * settings["spatial_merge_size"])


def _rows_of_cells(sides: list[int], cell: int) -> str:
    columns, rows = (math.ceil(side / cell) for side in sides)
    return "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]"
