"""Image prompts on SmolVLM, whatever the model of the run."""

import base64
import io
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

from benchmarks.harness import Row, in_env
from benchmarks.servers import started
from tokenlane import Renderer, Tokenizer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def chat(image: Image.Image, kind: str) -> list[dict[str, object]]:
    file = io.BytesIO()
    image.save(file, kind)
    url = f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return [{"role": "user", "content": parts}]


def cpu_ms(call: Callable[[], object], times: int) -> float:
    call()
    start = time.process_time()
    for _ in range(times):
        call()
    return 1e3 * (time.process_time() - start) / times


def one_720p_image() -> tuple[float, float]:
    from transformers import AutoProcessor

    messages = chat(Image.effect_noise((1280, 720), 30).convert("RGB"), "JPEG")
    renderer, processor = Renderer(Tokenizer.load(MODEL)), AutoProcessor.from_pretrained(MODEL)

    def theirs() -> list[int]:
        return processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)[0]

    if renderer.render(messages).ids != list(theirs()):
        raise RuntimeError("The ids differ from the processor's.")
    return cpu_ms(lambda: renderer.render(messages).ids, 50), cpu_ms(theirs, 3)


def run(model: Path) -> Iterator[Row]:
    ours, theirs = in_env("beside", one_720p_image)
    yield Row("A 720p JPEG: CPU", ours, "transformers' processor", theirs, "ms")
    body = json.dumps({"messages": chat(Image.new("RGB", (1, 1)), "PNG")}).encode()
    with started(sys.executable, "-m", "tokenlane", "serve", MODEL) as server:
        answers = server.ask([body] * 512, clients=128)
    good = sum(b'"mm_placeholders"' in answer for _, answer in answers)
    yield Row("A 1x1 PNG each, 128 at once: answered", good, "sent", 512, "requests")
