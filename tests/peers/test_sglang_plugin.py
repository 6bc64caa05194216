"""SGLang's own loaders, with and without our plug-in."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.peers.isolated import LOOPBACK_ONLY, with_weights
from tests.support import HUB

pytestmark = pytest.mark.peers
TEXT = "In 2048, an  owl 🦉 wrote <|im_end|>.\n" * 40


def report(text_model, image_model):
    """Runs inside the namespace, and prints what each tokenizer is and does."""
    from sglang.srt import hf_transformers
    from sglang.srt.plugins import load_plugins

    load_plugins()
    tokenizers = [
        hf_transformers.get_tokenizer(text_model),
        hf_transformers.get_processor(image_model).tokenizer,
    ]
    rows = []
    for tokenizer in tokenizers:
        is_ours = type(tokenizer).__module__.startswith("tokenlane")

        def cut(length, tokenizer=tokenizer):
            return tokenizer.encode(TEXT, truncation=True, max_length=length)

        # SGLang's own tokenizer cannot be shared between threads.
        with ThreadPoolExecutor(8 if is_ours else 1) as threads:
            ids = list(threads.map(cut, range(1, 400)))
        rows.append([is_ours, ids, tokenizer.decode(ids[-1])])
    print(json.dumps(rows))


def run(switch):
    models = [with_weights(HUB[name]) for name in ("smollm2", "smolvlm")]
    command = [*LOOPBACK_ONLY, sys.executable, "-m", "tests.peers.test_sglang_plugin", *models]
    settings = os.environ | {"TOKENLANE_SGLANG": switch, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=settings, stdout=subprocess.PIPE, check=True, timeout=280)
    return json.loads(done.stdout.splitlines()[-1])


def test_the_plugin_acts_only_if_asked_and_changes_no_id():
    for own, ours in zip(run(""), run("1"), strict=True):
        assert (own[0], ours[0]) == (False, True)
        assert own[1:] == ours[1:]


if __name__ == "__main__":
    report(*sys.argv[1:])
