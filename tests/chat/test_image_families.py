"""The later image families, against transformers' processors and mistral-common."""

import io
import json
import random

import pytest
from PIL import Image

from tests import makers
from tests.chat.helpers import says
from tests.chat.test_built_in_templates import mistral_ids
from tests.chat.test_images import SIZES, asks, picture, png_header
from tests.model.writers import tiny_folder
from tests.support import data
from tokenlane import InvalidInput, Renderer, Tokenizer

PIXTRAL = {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"}
INTERNVL = {"start_image_token": "<img>", "end_image_token": "</img>"}
INTERNVL |= {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"}
GEMMA = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
GEMMA |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
LLAMA = "image image_start image_end patch tile_x_separator tile_y_separator".split()  # noqa: SIM905
# For each family: its config, its named tokens, its marker, and its ids for 640 by 480 pixels.
FAMILIES = {
    "gemma4": ({}, GEMMA, "<|image|>", 268),
    "glm4v": ({}, {"image_token": "<|image|>"}, "<|image|>", 391),
    "internvl": ({}, INTERNVL, "<IMG_CONTEXT>", 3330),
    "internvl_chat": ({}, INTERNVL, "<image>", 3330),
    "llama4": ({}, {f"{name}_token": f"<|{name}|>" for name in LLAMA}, "<|image|>", 727),
    "llava": ({"vision_config": {"model_type": "pixtral"}}, PIXTRAL, "[IMG]", 1230),
    "mistral3": (
        {"spatial_merge_size": 2, "vision_config": {"patch_size": 14, "image_size": 1540}},
        PIXTRAL,
        "[IMG]",
        432,
    ),
}


def template(marker):
    return (
        "{% for m in messages %}{% for p in m.content %}"
        f"{{{{ '{marker}' if p.type == 'image' else p.text }}}}"
        "{% endfor %}{% endfor %}"
    )


def family_folder(path, family):
    config, tokens, marker, _ = FAMILIES[family]
    files = {
        "config.json": config | {"model_type": family},
        "tokenizer_config.json": {"extra_special_tokens": tokens},
        "chat_template.jinja": template(marker),
    }
    return tiny_folder(path, files)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_image_has_its_slot(tmp_path, family):
    tokenizer = Tokenizer.load(family_folder(tmp_path, family))
    *_, length = FAMILIES[family]
    prompt = Renderer(tokenizer).render([asks("a", picture((640, 480)), picture((640, 480)), "b")])
    start = len(tokenizer.encode("a", add_special_tokens=False))
    slots = [(item.offset, item.length) for item in prompt.media]
    assert slots == [(start, length), (start + length, length)]


@pytest.mark.parametrize("kind", ["input_audio", "video_url"])
def test_audio_and_video_are_refused_by_name(tmp_path, kind):
    renderer = Renderer(Tokenizer.load(family_folder(tmp_path, "gemma4")))
    with pytest.raises(InvalidInput, match=kind):
        renderer.render([says("user", [{"type": kind, kind: {}}])])


@pytest.mark.parametrize("name", ["tekken-v3", "v7m1", "tekken-v13"])
def test_mistrals_own_files_give_the_ids_of_mistral_common(name):
    renderer = Renderer(Tokenizer.load(makers.mistral_file(name)))
    for size in [(1, 1), (33, 57), (2048, 33), (3100, 57), (21, 4000), (3000, 1)]:
        image = picture(size)
        for parts in [("Look:", image), (image, "\nWhat?", image), ("One", image, "two")]:
            messages = [asks(*parts)]
            assert renderer.render(messages).ids == mistral_ids(name, messages, None)


def processor_of(family, path):
    """Built from the data's files where it has them, and otherwise from transformers' defaults."""
    import transformers as t

    host = t.PreTrainedTokenizerFast.from_pretrained(path)
    if family == "gemma4":
        files = json.loads(data("configs", "gemma-4-edge", "processor_config.json").read_text())
        images = t.Gemma4ImageProcessor(**files["image_processor"])
        others = (t.Gemma4AudioFeatureExtractor(), images, host, t.Gemma4VideoProcessor())
        return t.Gemma4Processor(*others)
    if family == "glm4v":
        images = t.Glm4vImageProcessor.from_pretrained(data("configs", "glm-4.1v"))
        return t.Glm4vProcessor(images, host, t.Glm4vVideoProcessor())
    if family.startswith("internvl"):
        images = t.GotOcr2ImageProcessor(size={"height": 448, "width": 448})
        return t.InternVLProcessor(images, host, t.InternVLVideoProcessor())
    if family == "llama4":
        return t.Llama4Processor(t.Llama4ImageProcessor(), host, chat_template=None)
    if family == "llava":
        return t.PixtralProcessor(t.PixtralImageProcessor(), host)
    images = t.PixtralImageProcessor(size={"longest_edge": 1540}, patch_size=14)
    return t.PixtralProcessor(images, host, patch_size=14, spatial_merge_size=2)


@pytest.mark.peers
@pytest.mark.parametrize("family", FAMILIES)
def test_ids_equal_the_processors(tmp_path, family):
    processor = processor_of(family, family_folder(tmp_path, family))
    if family == "internvl_chat":
        (tmp_path / "config.json").write_text(
            data("configs", "internvl2-2b/config.json").read_text()
        )
    else:
        processor.save_pretrained(tmp_path)
    renderer = Renderer(Tokenizer.load(tmp_path))
    draw = random.Random(1)
    drawn = [(int(2 ** draw.uniform(2, 11.3)), int(2 ** draw.uniform(2, 11.3))) for _ in range(50)]
    compared = 0
    for size in [*SIZES, *drawn, (336, 672), (337, 336), (896, 896), (5000, 2), (1, 900)]:
        file = io.BytesIO()
        Image.new("1", size).save(file, "PNG")
        chat = [asks("a", file.getvalue(), "b")]
        try:
            options = {"add_special_tokens": False, "padding": False, "return_tensors": "pt"}
            image = Image.new("RGB", size)
            made = processor(text=f"a{processor.image_token}b", images=[image], **options)
        except (ValueError, RuntimeError):
            with pytest.raises(InvalidInput, match="times as long as it is wide"):
                renderer.render(chat)
        else:
            assert renderer.render(chat).ids == made["input_ids"][0].tolist(), size
            compared += 1
    assert compared > 30


@pytest.mark.peers
def test_grids_equal_transformers_over_a_sweep(tmp_path):
    import torch
    from transformers.image_utils import SizeDict
    from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size
    from transformers.models.glm4v.image_processing_glm4v import Glm4vImageProcessor
    from transformers.models.got_ocr2.image_processing_got_ocr2 import GotOcr2ImageProcessor
    from transformers.models.llama4 import image_processing_llama4 as llama

    def count(family, token, *size):
        return renderers[family].render([asks(png_header(*size))]).text.count(token)

    renderers = {
        family: Renderer(Tokenizer.load(family_folder(tmp_path / family, family)))
        for family in FAMILIES
    }
    canvases = torch.tensor(llama.find_supported_resolutions(16, SizeDict(height=336, width=336)))
    glm = Glm4vImageProcessor()
    intern = GotOcr2ImageProcessor(size={"height": 448, "width": 448}, crop_to_patches=True)
    draw = random.Random(2)
    for _ in range(5000):
        step = draw.choice([1, 14, 48, 112])
        width, height = (step * draw.randint(30 // step + 1, 5000 // step) for _ in range(2))
        rows, columns = (llama.get_best_fit((height, width), canvases) // 336).tolist()
        has_grid = rows * columns > 1
        assert count("llama4", "tile_y", width, height) == rows * has_grid
        assert count("llama4", "tile_x", width, height) == rows * (columns - 1)
        sides = get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3)
        assert count("gemma4", "<|image|>", width, height) == sides[0] * sides[1] // 48**2
        patches = glm.get_number_of_image_patches(height, width, {})
        assert count("glm4v", "<|image|>", width, height) == patches // 4
        tiles = intern.get_number_of_image_patches(height, width, {})
        assert count("internvl", "<IMG_CONTEXT>", width, height) == 256 * tiles
