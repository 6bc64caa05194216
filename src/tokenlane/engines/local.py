"""transformers' own `generate`, one reply at a time. It is for trials and tests."""

import asyncio
import importlib
import inspect
import io
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tokenlane.chat.media.picture import bad_image
from tokenlane.engines.engine import BaseEngine, Sampling, Step, Steps, refuse
from tokenlane.errors import EngineError, LoadError
from tokenlane.prompt import Media, Prompt
from tokenlane.tokenizer.tokenizer import Tokenizer

# Dividing by a lower temperature overflows, and leaves only the best token anyway.
_GREEDY_BELOW = 1e-5


class LocalEngine(BaseEngine):
    scores_prompts = True

    def __init__(self, source: str, revision: str | None, *, sees_images: bool) -> None:
        self._source = weights_at(source)
        self._revision = revision
        self._sees_images = sees_images
        self._thread = ThreadPoolExecutor(1, "tokenlane-local")
        self._model: Any = None
        self._image_processor: Any = None

    async def start(self, tokenizer: Tokenizer | None) -> int | None:
        await asyncio.wrap_future(self._thread.submit(self._load))
        return None

    def check_request(self, prompt: Prompt, sampling: Sampling) -> None:
        if sampling.priority:
            raise refuse("local", "priority")
        if prompt.media and not self._sees_images:
            raise refuse("local", "messages", "images, which this model has no weights for")

    async def generate(self, prompt: Prompt, sampling: Sampling) -> Steps:
        loop = asyncio.get_running_loop()
        cancelled = threading.Event()
        # `max_tokens` bounds it. A slow reader must not hold up the one thread.
        steps: asyncio.Queue[Step | None] = asyncio.Queue()

        def send(step: Step) -> bool:
            loop.call_soon_threadsafe(steps.put_nowait, step)
            return cancelled.is_set()

        job = loop.run_in_executor(self._thread, self._run, prompt, sampling, send)
        job.add_done_callback(lambda _: steps.put_nowait(None))
        try:
            while step := await steps.get():
                yield step
            await job
        finally:
            cancelled.set()
            job.cancel()

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)
        self._model = None

    def _load(self) -> None:
        torch = import_for_local("torch")
        transformers = import_for_local("transformers")
        device = torch.accelerator.current_accelerator(check_available=True)
        kind = "AutoModelForImageTextToText" if self._sees_images else "AutoModelForCausalLM"
        options = {"revision": self._revision, "trust_remote_code": False}
        try:
            # Most CPUs only emulate 16-bit arithmetic.
            dtype = "auto" if device else torch.float32
            model = getattr(transformers, kind).from_pretrained(
                self._source, dtype=dtype, **options
            )
            self._model = model.to(device or "cpu")
            if self._sees_images:
                load = transformers.AutoImageProcessor.from_pretrained
                self._image_processor = load(self._source, **options)
        except Exception as error:
            raise LoadError(
                f"transformers cannot load {self._source}: {str(error).strip():.300} Name a model "
                "that has weights, or use another --engine."
            ) from error
        # The model's own defaults are already in each `Sampling`.
        self._model.generation_config = transformers.GenerationConfig()

    def _run(self, prompt: Prompt, sampling: Sampling, send: Callable[[Step], bool]) -> None:
        """`send` says whether to stop."""
        import torch

        from tokenlane.engines.local_hooks import Hooks, prompt_scores

        ids = torch.tensor([prompt.ids], device=self._model.device)
        pixels = self._pixels(prompt, ids) if prompt.media else {}
        scores = None
        if sampling.prompt_logprobs is not None:
            with torch.inference_mode():
                logits = self._model(input_ids=ids, **pixels).logits[0]
            scores = prompt_scores(logits, prompt.ids, sampling.prompt_logprobs)
        hooks = Hooks(sampling, send, scores)
        if sampling.seed is None:
            torch.seed()
        else:
            torch.manual_seed(sampling.seed)
        self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            **pixels,
            **_sampler_options(sampling),
            max_new_tokens=sampling.max_tokens or 2**20,
            logits_processor=[hooks.process],
            stopping_criteria=[hooks.after_token],
        )

    def _pixels(self, prompt: Prompt, ids: Any) -> dict[str, Any]:
        """What the model takes beside our ids."""
        model = self._model
        images = [_decoded(item) for item in prompt.media]
        inputs = dict(self._image_processor([images], return_tensors="pt").to(model.device))
        inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
        is_image = (ids == model.config.image_token_id).long()
        inputs |= {"mm_token_type_ids": is_image, "token_type_ids": is_image}
        taken = inspect.signature(model.forward).parameters
        return {name: value for name, value in inputs.items() if name in taken}


def weights_at(source: str) -> str:
    """The folder or hub id of a model, which may have been named by one of its files."""
    path = os.path.expanduser(source)
    return (os.path.dirname(path) or ".") if os.path.isfile(path) else path


def import_for_local(name: str) -> Any:
    try:
        module = importlib.import_module(name)
        from transformers import logging
    except ImportError as error:
        raise EngineError(
            f"The local engine needs {error.name}. Run: pip install 'tokenlane[local]'"
        ) from error
    # Progress bars are for a person. They would only fill a log.
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    return module


def _sampler_options(sampling: Sampling) -> dict[str, object]:
    if sampling.temperature < _GREEDY_BELOW:
        return {"do_sample": False}
    return {
        "do_sample": True,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p or None,
    }


def _decoded(item: Media) -> Any:
    from PIL import Image, ImageOps

    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(item.bytes))).convert("RGB")
    except Exception as error:  # Pillow's readers raise a dozen kinds.
        raise bad_image("has pixels that cannot be read. Send the whole file") from error
