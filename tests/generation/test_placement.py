import asyncio
import base64
import io
import json

from PIL import Image

from tests.support import load
from tokenlane import Renderer, TokenizerPool
from tokenlane.chat.messages.conversation import JsonMessages
from tokenlane.generation import model as model_module
from tokenlane.generation.prompts import PromptLimits
from tokenlane.generation.request import Chat
from tokenlane.generation.settings import Settings


def test_tiny_images_weigh_what_they_expand_to(monkeypatch):
    run, weights, file = model_module.run, [], io.BytesIO()
    monkeypatch.setattr(
        model_module, "run", lambda *job, chars: weights.append(chars) or run(*job, chars=chars)
    )
    Image.new("RGB", (1, 1)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "text", "text": "a"}, *[{"type": "image_url", "image_url": {"url": url}}] * 2]

    async def render():
        renderer, settings = Renderer(load("smolvlm")), Settings(model_names=("m",))
        async with model_module.ServedModel(renderer, TokenizerPool(renderer), settings) as model:
            for content in (parts[:1], parts):
                message = json.dumps({"role": "user", "content": content}).encode()
                await model.render(Chat(size=9, messages=JsonMessages([message])), PromptLimits())

    asyncio.run(render())
    assert weights == [9, 9 + 2 * 32 * 1024]
