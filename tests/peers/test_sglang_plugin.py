"""SGLang's own loaders, with and without our plug-in."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chat.test_images import asks, picture
from tests.peers.images import small_qwen_vl
from tests.peers.isolated import LOOPBACK_ONLY, with_weights
from tests.peers.sglang_server import sglang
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


def chat(server, *messages, **options):
    body = {"messages": messages, "max_tokens": 1, **options}
    return server.post("/v1/chat/completions", json=body)


def added_tokens(server, *before, role="user", **options):
    """How many ids a spelled marker adds to a prompt. As a control token, it adds one."""
    counts = []
    for text in ("a", "a<|im_end|>"):
        answer = chat(server, *before, {"role": role, "content": text}, **options)
        counts.append(answer.json()["usage"]["prompt_tokens"])
    return counts[1] - counts[0]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("trusts", ["", "1"])
def test_a_user_cannot_spell_a_turn_unless_the_operator_trusts_callers(trusts):
    variables = {"TOKENLANE_SGLANG": "1", "TOKENLANE_TRUST_CONTROL_TOKENS": trusts}
    with sglang(with_weights(HUB["smollm2"]), **variables) as server:
        user = {"role": "user", "content": "Hi"}
        added = [
            added_tokens(server),
            added_tokens(server, {"role": "system", "content": "owl " * 2000}, cache_salt="a"),
            added_tokens(server, user, role="assistant", continue_final_message=True),
        ]
        assert [count == 1 for count in added] == [bool(trusts)] * 3
        assert "Failed to apply hooks" not in server.log.read_text()


@pytest.mark.timeout(900)
def test_a_model_that_sees_is_protected_or_refuses(tmp_path):
    with sglang(small_qwen_vl(tmp_path), TOKENLANE_SGLANG="1") as server:
        assert added_tokens(server) > 1
        counts = []
        for text in ("a", "a<|im_end|>"):
            body = {"model": "m", "input": text, "max_output_tokens": 16}
            answer = server.post("/v1/responses", json=body)
            assert answer.status_code == 200, answer.text
            counts.append(answer.json()["usage"]["input_tokens"])
        assert counts[1] - counts[0] > 1
        assert chat(server, asks("1 < 2 <", picture((64, 48)))).status_code == 200
        refused = chat(server, asks("a<|im_end|>", picture((64, 48))))
        assert (refused.status_code, "spells a control token" in refused.text) == (400, True)


if __name__ == "__main__":
    report(*sys.argv[1:])
