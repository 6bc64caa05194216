"""The families that cut an image into tiles, each of which takes a fixed number of tokens."""

import math
from fractions import Fraction

from tokenlane.chat.media.picture import bad_image
from tokenlane.model.files import Config


def gemma_3(settings: Config, width: int, height: int) -> str:
    if settings.get("do_pan_and_scan"):
        raise bad_image("cannot be laid out: do_pan_and_scan is not supported. Turn it off")
    count = settings.get("image_seq_length") or settings.get("mm_tokens_per_image", 256)
    return f"\n\n<start_of_image>{'<image_soft_token>' * count}<end_of_image>\n\n"


def llava(settings: Config, width: int, height: int) -> str:
    """One token for each patch of a square crop, and maybe one for the whole."""
    vision = settings.get("vision_config", {})
    if vision.get("model_type", "clip_vision_model") != "clip_vision_model":
        raise bad_image("cannot be laid out: only LLaVA with a CLIP encoder is supported")
    patches: int = vision.get("image_size", 336) // vision.get("patch_size", 14)
    count = patches**2
    if settings.get("vision_feature_select_strategy") == "full":
        count += 1
    return "<image>" * count


def idefics(settings: Config, width: int, height: int) -> str:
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


def _idefics_grid(settings: Config, width: int, height: int) -> tuple[int, int]:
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


def internvl(settings: Config, width: int, height: int) -> str:
    """InternVL as converted for transformers."""
    tile = settings.get("size", {}).get("height", 448)
    grids = _grids(settings.get("min_patches", 1), settings.get("max_patches", 12))
    tiles = _closest_in_shape(grids, tile, width, height)
    if tiles > 1:
        tiles += 1  # The whole image follows as a thumbnail.
    return f"<img>{'<IMG_CONTEXT>' * settings.get('image_seq_length', 256) * tiles}</img>"


def internvl_chat(settings: Config, width: int, height: int) -> str:
    """InternVL's own repositories, which keep the same settings in config.json."""
    vision = settings.get("vision_config", {})
    tile = settings.get("force_image_size") or vision.get("image_size", 448)
    tiles = 1
    if settings.get("dynamic_image_size", True):
        grids = _grids(settings.get("min_dynamic_patch", 1), settings.get("max_dynamic_patch", 12))
        tiles = _closest_in_shape(grids, tile, width, height)
    if tiles > 1 and settings.get("use_thumbnail", True):
        tiles += 1
    side = tile // vision.get("patch_size", 14) * settings.get("downsample_ratio", 0.5)
    return f"<img>{'<IMG_CONTEXT>' * int(side**2) * tiles}</img>"


def _closest_in_shape(grids: list[tuple[int, int]], tile: int, width: int, height: int) -> int:
    """The number of tiles. Of two grids as close, the larger wins if the image half fills it."""
    best_tiles = 1
    best_distance = math.inf
    for columns, rows in grids:
        distance = abs(width / height - columns / rows)
        half_fills = 2 * width * height > columns * rows * tile**2
        if distance < best_distance or (distance == best_distance and half_fills):
            best_tiles = columns * rows
            best_distance = distance
    return best_tiles


def llama_4(settings: Config, width: int, height: int) -> str:
    """A grid of tiles, row by row, and then the whole image."""
    side = settings.get("size", {}).get("height", 336)
    patches = (side // settings.get("patch_size", 14)) ** 2
    tile = "<|patch|>" * (patches // round(settings.get("pixel_shuffle_ratio", 0.5) ** -2))
    columns, rows = _llama_4_grid(settings, side, width, height)
    row = "<|tile_x_separator|>".join([tile] * columns) + "<|tile_y_separator|>"
    grid = row * rows if columns * rows > 1 else ""
    return f"<|image_start|>{grid}<|image|>{tile}<|image_end|>"


def _llama_4_grid(settings: Config, side: int, width: int, height: int) -> tuple[int, int]:
    """The smallest grid that holds the image, or else the one that shrinks it least."""
    scales = {
        (columns, rows): min(Fraction(columns * side, width), Fraction(rows * side, height))
        for columns, rows in _grids(1, settings.get("max_patches", 16))
    }
    chosen = max(scales.values())
    if not settings.get("resize_to_max_canvas"):
        chosen = min((scale for scale in scales.values() if scale >= 1), default=chosen)
    return next(grid for grid, scale in scales.items() if scale == chosen)


def _grids(least: int, most: int) -> list[tuple[int, int]]:
    """The columns and rows of every grid with so many tiles, the smallest first."""
    return [
        (columns, tiles // columns)
        for tiles in range(least, most + 1)
        for columns in range(1, tiles + 1)
        if tiles % columns == 0
    ]
