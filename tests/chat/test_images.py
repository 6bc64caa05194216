import base64
import hashlib
import io
import json
import shutil
import struct
import zlib

import pytest
from PIL import Image, ImageFile

from tests import internals
from tests.chat.helpers import renderer, says
from tests.support import data, folder, load, needs_transformers
from tokenlane import InvalidInput, Renderer, Tokenizer

IMAGE_ID = 49190
SIZES = [
    *((1, 1), (13, 57), (28, 28), (42, 70), (511, 513), (512, 512), (640, 480), (1280, 720)),
    *((2048, 511), (2048, 512), (2048, 513), (1025, 2048), (4000, 21), (3000, 2999)),
]


def picture(size=(1, 1), kind="PNG", orientation=None):
    file, exif = io.BytesIO(), Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    Image.new("RGB", size).save(file, kind, exif=exif)
    return file.getvalue()


def url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def asks(*parts):
    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return {"type": "image_url", "image_url": {"url": url(item)}}

    return says("user", list(map(part, parts)))


def test_an_image_marker_in_text_is_not_a_slot():
    content = picture()
    prompt = renderer("smolvlm").render([asks("is <image> a tag?", content)])
    [item] = prompt.media
    slot = prompt.ids[item.offset : item.offset + item.length]
    assert slot.count(IMAGE_ID) == prompt.ids.count(IMAGE_ID) == 17 * 64
    assert load("smolvlm").decode(prompt.ids[: item.offset]).endswith("is <image> a tag?")
    assert load("smolvlm").decode(prompt.ids[item.offset + item.length :]).startswith("<end_of")
    assert (item.bytes, item.hash) == (content, hashlib.sha256(content).hexdigest())


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_exif_rotation_is_honoured_without_decoding(kind, monkeypatch):
    turned, upright = picture((90, 30), kind, orientation=6), picture((30, 90))
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    render = renderer("smolvlm").render
    assert render([asks(turned)]).ids == render([asks(upright)]).ids
    assert "<row_4_col_2>" in render([asks(turned)]).text


def test_a_turn_that_is_dropped_takes_its_image_with_it():
    chat = [asks(picture()), says("assistant", "Black."), says("user", "Why?")]
    fitted = renderer("smolvlm").render(chat, max_prompt_tokens=500, overflow="drop_oldest")
    assert (fitted.media, fitted.dropped, IMAGE_ID in fitted.ids) == ((), (0, 1), False)


def test_images_that_announce_too_many_ids_are_refused_before_encoding(tmp_path, monkeypatch):
    ours = Renderer(Tokenizer.load(model_folder(tmp_path, "qwen3.5", "qwen3")))
    chat = [asks(*[png_header(8000, 8000)] * 256)]
    ours.render([says("user", "Hi")])
    encoded = internals.record_encoded_texts(monkeypatch, ours.tokenizer)
    with pytest.raises(InvalidInput, match="49152 tokens in its images, but the limit is 32768"):
        ours.render(chat, max_prompt_tokens=32768)
    with pytest.raises(InvalidInput, match="together they take"):
        ours.render(chat)
    assert encoded == []


def test_extend_places_a_new_image():
    chosen, reply = renderer("smolvlm"), load("smolvlm").encode(" Black.<end_of_utterance>")
    first, second = asks(picture()), asks("And", picture((60, 30)))
    whole = chosen.render([first, says("assistant", "Black."), second])
    extended = chosen.extend(chosen.render([first]), reply, [second])
    assert (extended.ids, extended.media) == (whole.ids, whole.media)


def png_header(width, height):
    """A file that announces this size, and has the pixels of a tiny image."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return picture()[:12] + header + struct.pack(">I", zlib.crc32(header)) + picture()[33:]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (f"file://{__file__}", "never read"),
        (__file__, "never read"),
        ("http://127.0.0.1:9/a.png", "allowed-media-domains"),
        (None, "data: URL"),
        ("data:image/png;base64,a", "not valid base64"),
        (url(b"not an image"), "cannot be read"),
        (url(picture()[:20]), "cannot be read"),
        (url(png_header(50_000, 50_000)), "pixels"),
    ],
    ids=range(8),
)
def test_a_bad_image_is_refused_with_the_cause(source, cause):
    with pytest.raises(InvalidInput, match=cause):
        renderer("smolvlm").render([says("user", [{"type": "image_url", "image_url": source}])])


def test_another_family_is_refused_by_name():
    template = data("templates", "Qwen3.5-4B.jinja").read_text()
    with pytest.raises(InvalidInput, match="model type 'qwen3'"):
        Renderer(load("qwen3"), chat_template=template).render([asks(picture())])


def model_folder(tmp_path, config, tokenizer):
    """A model's real configs, with a tokenizer from the test data."""
    for source in (folder(tokenizer), data("configs", config)):
        for file in source.iterdir():
            shutil.copyfile(file, tmp_path / file.name)
    return tmp_path


@pytest.mark.full
@pytest.mark.parametrize("orientation", [None, 8])
def test_smolvlm_ids_equal_the_processors(orientation):
    from transformers import AutoProcessor
    from transformers.image_utils import load_image

    processor = AutoProcessor.from_pretrained(folder("smolvlm"))
    for size in SIZES[:: 3 if orientation else 1]:
        content = picture(size, "JPEG", orientation)
        chat = [says("user", [{"type": "image"}, {"type": "text", "text": "What?"}])]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        [expected] = processor(text=text, images=[load_image(url(content))])["input_ids"]
        assert renderer("smolvlm").render([asks(content, "What?")]).ids == list(expected)


@needs_transformers
@pytest.mark.parametrize(("longest", "tile"), [(2048, 512), (1456, 364), (512, 512)])
def test_idefics_tiles_equal_the_image_processors_over_a_sweep(longest, tile, tmp_path):
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    settings = {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": tile}}
    theirs = Idefics3ImageProcessorPil(**settings)
    for file in folder("smolvlm").glob("*.json"):
        shutil.copyfile(file, tmp_path / file.name)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    (tmp_path / "processor_config.json").write_text('{"image_seq_len": 1}')
    ours = Renderer(Tokenizer.load(tmp_path))
    for width, height in [*SIZES, *((2048, h) for h in range(500, 2060, 4))]:
        for size in ((width, height), (height, width)):
            tiles, *_ = theirs.get_number_of_image_patches(size[1], size[0], {})
            ids = ours.render([asks(png_header(*size))]).ids
            assert ids.count(IMAGE_ID) == max(tiles, 1), size  # It counts a lone tile as 0.


@needs_transformers
@pytest.mark.parametrize("config", ["qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen3.5"])
def test_qwen_counts_equal_the_image_processors(config, tmp_path):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    ours = Renderer(Tokenizer.load(model_folder(tmp_path, config, "qwen3")))
    theirs = Qwen2VLImageProcessorPil.from_pretrained(tmp_path)
    for width, height in [*SIZES, (5000, 4000)]:
        if width * height < 400_000:
            patches = theirs(Image.new("RGB", (width, height)))["image_grid_thw"][0].prod()
        else:
            patches = theirs.get_number_of_image_patches(height, width, {})
        file = io.BytesIO()
        Image.new("1", (width, height)).save(file, "PNG")
        prompt = ours.render([asks("a", file.getvalue(), picture())])
        first, _ = prompt.media
        slot = prompt.ids[first.offset - 1 : first.offset + first.length + 1]
        assert slot == [151652, *[151655] * (patches // 4), 151653]


def with_tokens(path, tokens):
    config = json.loads((path / "tokenizer_config.json").read_text())
    config["extra_special_tokens"] = tokens
    (path / "tokenizer_config.json").write_text(json.dumps(config))
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(path)


@pytest.mark.full
@pytest.mark.parametrize("family", ["gemma-3-vlm", "llava-1.5-hf"])
def test_fixed_size_families_equal_their_processors(family, tmp_path):
    import transformers

    path = model_folder(tmp_path, family, "phi-3")
    if family == "gemma-3-vlm":
        names = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
        host = with_tokens(path, {f"{name}_token": token for name, token in names.items()})
        images = transformers.Gemma3ImageProcessorPil.from_pretrained(path)
        template = json.loads((path / "chat_template.json").read_text())["chat_template"]
        processor = transformers.Gemma3Processor(images, host, chat_template=template)
    else:
        host = with_tokens(path, {"image_token": "<image>"})
        images = transformers.CLIPImageProcessorPil(size=336, crop_size=336)
        template = "{% for p in messages[0].content %}{{ p.text or '<image>\\n' }}{% endfor %}"
        template = "{% for m in messages[:1] %}" + template + "{% endfor %}"
        processor = transformers.LlavaProcessor(
            images, host, 14, "default", template, num_additional_image_tokens=1
        )
    ours = Renderer(Tokenizer.from_transformers(host), chat_template=template)
    chat = [says("user", [{"type": "image"}, {"type": "text", "text": "What?"}])]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    for size in ((13, 57), (1280, 720)):
        [expected] = processor(text=text, images=[Image.new("RGB", size)])["input_ids"]
        assert ours.render([asks(picture(size), "What?")]).ids == list(expected)
