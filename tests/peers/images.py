"""Small models that see, and the proof that images reach an engine through tokenlane whole."""

import io
import json
import shutil

import pytest
from PIL import Image

from tests.chat.test_images import asks, model_folder
from tests.peers.isolated import with_weights
from tests.support import HUB


def one_tile_smolvlm(tmp_path):
    """One tile in place of seventeen keeps it quick."""
    model = shutil.copytree(with_weights(HUB["smolvlm"]), tmp_path / "model")
    _change(model / "preprocessor_config.json", do_image_splitting=False)
    return model


def small_qwen_vl(tmp_path):
    """Qwen2.5-VL's real processor and template, with two layers of random weights."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    model = model_folder(tmp_path, "qwen2.5-vl", "qwen3")
    vision = json.loads((model / "config.json").read_text())["vision_config"]
    vision |= {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    vision |= {"out_hidden_size": 256, "fullatt_block_indexes": [1]}
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2}
    _change(model / "config.json", vision_config=vision, num_attention_heads=2, **sizes)
    template = json.loads((model / "chat_template.json").read_text())["chat_template"]
    _change(model / "tokenizer_config.json", chat_template=template)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(model)).save_pretrained(
        model
    )
    return model


def check_image_chats(front, engine):
    """The engine's own chat route makes the same prompt, so it must give the same logprobs."""
    seen = []
    for colours in (["red"], ["blue"], ["red", "blue"]):
        images = [_picture(colour, (64 + 90 * n, 48)) for n, colour in enumerate(colours)]
        body = {"messages": [asks(*images, "What colour is this?")], "max_tokens": 2}
        body |= {"temperature": 0, "logprobs": True, "top_logprobs": 1, "repetition_penalty": 1}
        ours, own = (s.post("/v1/chat/completions", json=body) for s in (front.server, engine))
        assert (ours.status_code, own.status_code) == (200, 200), ours.text + own.text
        assert ours.json()["usage"]["prompt_tokens"] == own.json()["usage"]["prompt_tokens"]
        assert _logprobs(ours) == pytest.approx(_logprobs(own), abs=1e-3)
        seen.append(_logprobs(ours))
    assert seen[0] != pytest.approx(seen[1], abs=1e-3)


def _logprobs(response):
    return [entry["logprob"] for entry in response.json()["choices"][0]["logprobs"]["content"]]


def _picture(colour, size):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


def _change(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
