"""Models and data for tests. Whatever needs TOKENLANE_TEST_DATA skips without it."""

import functools
import importlib.util
import json
import os
from pathlib import Path

import pytest
import tokenizers
from hypothesis import strategies as st

from tokenlane import Tokenizer
from tokenlane.model import hub

HUB = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "t5": "google-t5/t5-small",
    "bert": "google-bert/bert-base-uncased",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "roberta": "FacebookAI/roberta-base",
}
DATA_MODELS = ["qwen3", "llama-3.1", "gpt-oss", "deepseek-v3", "glm-4.6", "mistral-nemo", "phi-3"]
MODELS = [*HUB, *DATA_MODELS]
# Of a sweep over all models, templates or reply formats, `make test` takes one of each kind.
QUICK = {
    *("smollm2", "qwen3", "phi-3", "bert", "t5"),
    *("Qwen-Qwen3-0.6B", "Qwen3.5-4B", "google-gemma-4-31B-it", "LFM2-8B-A1B", "MiniMax-M2"),
    *("deepseek-ai-DeepSeek-V3.2", "microsoft-Phi-3.5-mini-instruct"),
    *("v3", "tekken-v13", "deepseek_v4", "kimi_k3"),
    *("hermes", "qwen_xml", "gemma_4", "python_list", "gpt_oss", "mistral_list"),
}

ON_TOKENIZERS_1 = hasattr(tokenizers, "CompiledTokenizer")
BACKENDS = ["tokenizers", *(["fastokens"] if importlib.util.find_spec("fastokens") else [])]
needs_transformers = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="needs transformers"
)


def data(*parts):
    root = os.environ.get("TOKENLANE_TEST_DATA")
    if not root:
        pytest.skip("TOKENLANE_TEST_DATA is not set")
    return Path(root, *parts)


def sweep(names):
    """Parameters, of which all but the quick ones are marked as extended."""
    return [pytest.param(name, marks=_marks(name)) for name in names]


def template_sweep(where=lambda path: True):
    """As `sweep`, for the files of the test data's templates."""
    return [
        pytest.param(*case.values, id=case.id, marks=case.marks or _marks(case.id))
        for case in data_files("templates/*.jinja", where)
    ]


def _marks(name):
    return () if name in QUICK else pytest.mark.extended


def data_files(pattern, where=lambda path: True):
    """Parameters for a test over files. It skips without the data, and fails if no file fits."""
    root = os.environ.get("TOKENLANE_TEST_DATA")
    if not root:
        return [pytest.param(None, marks=pytest.mark.skip("TOKENLANE_TEST_DATA is not set"))]
    paths = filter(where, sorted(Path(root).glob(pattern)))
    return [pytest.param(path, id=path.stem) for path in paths]


@functools.cache
def folder(name):
    if name == "tiny":  # It has one token for each byte and each marker, and loads in no time.
        return Path(__file__).parent / "released" / "model"
    return hub.fetch(HUB[name], None) if name in HUB else data("tokenizers", name)


def load(name, backend="auto"):
    """One tokenizer a model for the whole run."""
    return _load(name, backend)


@functools.cache
def _load(name, backend):
    return Tokenizer.load(folder(name), backend=backend)


@functools.cache
def reference(name):
    """The model's own tokenizer.json in the installed tokenizers, with nothing of ours."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder(name) / "tokenizer.json"))
    if name == "minilm":  # Its file pads and truncates every text.
        settings = json.loads(tokenizer.to_str()) | {"padding": None, "truncation": None}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
    return tokenizer.compile() if ON_TOKENIZERS_1 else tokenizer


@functools.cache
def conversations(name):
    return [json.loads(line) for line in data("chat", f"{name}.jsonl").read_text().split("\n")[:-1]]


def tricky_text(*extra, max_size=24):
    """Texts made of what tokenizers get wrong, and of `extra`, such as a model's markers."""
    pieces = [
        *("a", "lamp", "The", "I", "'s", "'LL", "'ſ", "1", "20480", ".", ",", ":", '"', "/", "<"),
        *(" ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000", "\x1c", "\x00", "▁"),
        *(
            "é",
            "e\u0301",
            "Å",
            "ﬁ",
            "你好",
            "。",
            "，",
            "한글",
            "ไทย",
            "🦉",
            "👩‍👧",
            "\ufffd",
            "\u200b",
        ),
        *extra,
    ]
    return st.lists(st.sampled_from(pieces), max_size=max_size).map("".join)
