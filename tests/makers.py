"""Models in their makers' own files, and the makers' libraries as the reference for them."""

import base64
import functools
import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import pytest

from tests.model.writers import write_folder
from tests.support import data

# A test with this runs on a sample of the data, and under `make test-peers` on all of it.
sample_and_all = pytest.mark.parametrize(
    "whole",
    [pytest.param(False, id="sample"), pytest.param(True, id="all", marks=pytest.mark.peers)],
)
MISTRAL_FILES = {
    "v1": "tokenizer.model.v1",
    "v2": "mistral_instruct_tokenizer_240216.model.v2",
    "v3": "mistral_instruct_tokenizer_240323.model.v3",
    "v7": "mistral_instruct_tokenizer_241114.model.v7",
    "v7m1": "mistral_instruct_tokenizer_241114.model.v7m1",
    "tekken": "tekken_240718.json",
    "tekken-images": "tekken_240911.json",
}
KIMI_TOKENS = ["[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"]
KIMI_TOKENS += ["[UNK]", "[PAD]"]
_scratch = functools.cache(tempfile.TemporaryDirectory)


def scratch_folder(name, files):
    """A folder that lasts for the whole run."""
    return write_folder(Path(_scratch().name, name), files)


def package_file(package, *parts):
    """A file of an installed package, which is not imported."""
    if not (spec := importlib.util.find_spec(package)):
        pytest.skip(f"needs {package}")
    return Path(spec.submodule_search_locations[0], *parts)


@functools.cache
def lone_module(package, path):
    """One module of a package that is too heavy to import."""
    spec = importlib.util.spec_from_file_location(f"lone_{package}", package_file(package, path))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def mistral_file(name):
    """A file that mistral-common ships, or for "tekken-v13" and its like, one made from that."""
    if name in MISTRAL_FILES:
        return package_file("mistral_common", "data", MISTRAL_FILES[name])
    return scratch_folder(name, {"tekken.json": small_tekken(name[7:])}) / "tekken.json"


@functools.cache
def _tekken_start():
    tekken = json.loads(mistral_file("tekken-images").read_text())
    return tekken | {"vocab": tekken["vocab"][:9000]}


def small_tekken(version):
    """The first tokens of a real file, under another version."""
    start = _tekken_start()
    from mistral_common.tokens.tokenizers.base import SpecialTokens

    sizes = {"default_vocab_size": 8100, "default_num_special_tokens": 100}
    tekken = start | {"config": start["config"] | sizes | {"version": version}}
    if version != "v3":
        names = [token.value for token in SpecialTokens]
        names = [name for name in names if version > "v12" or "THINK" not in name]
        names = [name for name in names if version != "v7" or "THINK" not in name]
        tekken["special_tokens"] = [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ]
        tekken["image"] = {"image_patch_size": 14, "max_image_size": 1540, "spatial_merge_size": 2}
    if version == "v15":
        efforts = {"type": "enum", "accepts_none": True, "values": ["none", "high"]}
        tekken["model_settings_builder"] = {"reasoning_effort": efforts | {"default": "none"}}
    return tekken


@functools.cache
def mistral_reference(name):
    file = mistral_file(name)
    from mistral_common.protocol.instruct.validator import ValidationMode
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    return MistralTokenizer.from_file(file, mode=ValidationMode.test)


def llama_file(version):
    return package_file("llama_models", f"llama{version}", "tokenizer.model")


@functools.cache
def ranks(count):
    """The first tokens of Llama 4, which stand in for vocabularies that cannot be had."""
    lines = llama_file(4).read_bytes().splitlines()[:count]
    return {base64.b64decode(line.split()[0]): rank for rank, line in enumerate(lines)}


def kimi_files(count, model_type="kimi_k3"):
    listed = {
        str(token_id): {"content": content, "special": not content.startswith("<|")}
        for token_id, content in enumerate(KIMI_TOKENS, count)
    }
    return {
        "tiktoken.model": b"".join(llama_file(4).read_bytes().splitlines(True)[:count]),
        "config.json": {"model_type": model_type, "eos_token_id": count + 2},
        "tokenizer_config.json": {
            "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
            "added_tokens_decoder": listed,
        },
    }


@functools.cache
def deepseek_folder(model_type):
    """DeepSeek V3's vocabulary, with the later models' markers in place of unused tokens."""
    text = data("tokenizers", "deepseek-v3", "tokenizer.json").read_text()
    markers = ["<think>", "</think>", "｜DSML｜", "<｜System｜>", "<｜latest_reminder｜>"]
    for number, marker in enumerate(markers):
        text = text.replace(f"<｜place▁holder▁no▁{number}｜>", marker)
    config = {"model_type": model_type, "bos_token_id": 0, "eos_token_id": 1}
    return scratch_folder(model_type, {"tokenizer.json": text, "config.json": config})
