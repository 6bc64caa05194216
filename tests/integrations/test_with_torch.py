"""Processors, pipelines, `generate` and the example, on real models."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from tests.integrations.hosts import LONG, new_stock, plain, wrap
from tests.support import HUB

pytestmark = pytest.mark.full


def test_smolvlms_processor_on_8_threads_beside_truncating_encodes():
    from transformers import AutoProcessor

    small = {"size": {"longest_edge": 512}}
    stock = AutoProcessor.from_pretrained(HUB["smolvlm"], **small)
    tok = wrap(stock.tokenizer)

    def work(i, tok, new_processor):
        if i % 2:
            return tok(LONG, truncation=True, max_length=4 + i).data
        image = Image.new("RGB", (40 + i, 30), (i, 0, 0))
        inputs = new_processor()(text=f"<image>{LONG} {i}", images=[image], return_tensors="pt")
        return inputs["input_ids"].tolist(), inputs["pixel_values"].sum().item()

    def processor_over_ours():
        # Its constructor adds special tokens to the tokenizer that the other threads are using.
        return type(stock)(stock.image_processor, tok, image_seq_len=stock.image_seq_len)

    serial = [work(i, stock.tokenizer, lambda: stock) for i in range(48)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda i: work(i, tok, processor_over_ours), range(48))) == serial


def test_torch_tensors_a_pipeline_and_generate():
    from transformers import pipeline

    host = new_stock("smollm2")
    ours = wrap(host)
    options = {"padding": True, "return_tensors": "pt"}
    assert plain(ours([LONG, "a"], **options)) == plain(host([LONG, "a"], **options))

    writer = pipeline("text-generation", HUB["smollm2"], tokenizer=ours, dtype="float32")
    [result] = writer("One, two, three, four,", max_new_tokens=1, do_sample=False)
    assert result["generated_text"] == "One, two, three, four, five"
    inputs = ours("One, two, three, four,", return_tensors="pt")
    [ids] = writer.model.generate(**inputs, max_new_tokens=9, stop_strings="six", tokenizer=ours)
    assert ours.decode(ids) == "One, two, three, four, five, six"


@pytest.mark.slow
def test_the_example_streams_an_answer_that_fits_its_schema():
    example = Path(__file__).parents[2] / "examples/own_loop.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    answer, _, reason = done.stdout.partition("\nfinish_reason: ")
    assert (json.loads(answer), reason) == ({"capital": "Paris"}, "stop\n")
