"""The local engine, with real weights."""

import base64
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image

from tests.engines.proofs import GREEDY, Proofs
from tests.engines.serving import QUESTION, Front
from tests.serving import serve
from tests.support import HUB, folder

pytestmark = pytest.mark.full
TRUST = "--trust-request-chat-template"


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """torch's threads spin while they wait, which starves a small machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


def transformers_reply(model_class, source, inputs, decode, max_tokens):
    import torch

    model = model_class.from_pretrained(source, dtype=torch.float32)
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens)
    return decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


class TestSmolLM2(Proofs):
    @pytest.fixture(scope="class")
    @staticmethod
    def front():
        with serve(HUB["smollm2"], "--engine", "local", TRUST, wait=280) as server:
            yield Front(server)

    @pytest.fixture(scope="class")
    @staticmethod
    def own_reply():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tok = AutoTokenizer.from_pretrained(HUB["smollm2"])
        inputs = tok.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
        limit = GREEDY["max_tokens"]
        return transformers_reply(AutoModelForCausalLM, HUB["smollm2"], inputs, tok.decode, limit)

    def test_it_has_regexes_minimums_and_allowed_ids(self, front):
        assert front.content(structured_outputs={"regex": "[0-9]{3}"}, min_tokens=9).isdigit()
        assert front.chat(min_tokens=10, **GREEDY).usage.completion_tokens > 10
        assert front.content(allowed_token_ids=[4461], max_tokens=2) == " blue blue"
        options = {"allowed_token_ids": [4461], "bad_words": ["blue"]}
        with pytest.raises(openai.BadRequestError, match="no token to sample"):
            front.chat(**options)

    @pytest.mark.slow
    def test_200_requests_with_bad_words_succeed_50_at_a_time(self, front):
        def next_word(_):
            return front.complete("One, two,", bad_words=["three"], temperature=0, max_tokens=1)

        assert front.complete("One, two,", temperature=0, max_tokens=1).choices[0].text == " three"
        with ThreadPoolExecutor(50) as threads:
            [text] = {reply.choices[0].text for reply in threads.map(next_word, range(200))}
        assert text != " three"


@pytest.mark.slow
def test_an_image_gets_the_answer_that_transformers_gives(tmp_path):
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForImageTextToText, AutoProcessor

    # One tile in place of seventeen keeps this quick.
    model = shutil.copytree(
        folder("smolvlm"), tmp_path / "model", ignore=lambda *_: ["model.safetensors"]
    )
    (model / "model.safetensors").symlink_to(hf_hub_download(HUB["smolvlm"], "model.safetensors"))
    settings = model / "preprocessor_config.json"
    settings.write_text(
        json.dumps(json.loads(settings.read_text()) | {"do_image_splitting": False})
    )
    image, file = Image.new("RGB", (64, 48), "red"), io.BytesIO()
    image.save(file, "PNG")

    def question(data):
        url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
        return [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}
        ]

    text = {"type": "text", "text": "What colour is this?"}
    with serve(model, "--engine", "local", wait=280) as server:
        ours = Front(server).content(question(file.getvalue()), temperature=0, max_tokens=6)
        with pytest.raises(openai.BadRequestError, match="pixels that cannot be read"):
            Front(server).chat(question(file.getvalue()[:-40]))
    processor = AutoProcessor.from_pretrained(model)
    messages = [{"role": "user", "content": [{"type": "image"}, text]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    assert ours == transformers_reply(
        AutoModelForImageTextToText, model, inputs, processor.decode, 6
    )
    assert "red" in ours.lower()


def test_a_model_without_weights_fails_start_up_in_words(tmp_path):
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(folder("smollm2") / name, tmp_path)
    with (
        pytest.raises(AssertionError, match=r"tokenlane: .*Name a model that has weights"),
        serve(tmp_path, "--engine", "local"),
    ):
        pass
