import asyncio
import base64
import io

from PIL import Image

from tests.support import load
from tokenlane import Renderer, TokenizerPool
from tokenlane.service import service as service_module
from tokenlane.service.prompts import Extras, Room
from tokenlane.service.settings import Settings


def test_tiny_images_weigh_what_they_expand_to(monkeypatch):
    run, weights, file = service_module.run, [], io.BytesIO()
    monkeypatch.setattr(
        service_module, "run", lambda *job, chars: weights.append(chars) or run(*job, chars=chars)
    )
    Image.new("RGB", (1, 1)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "text", "text": "a"}, *[{"type": "image_url", "image_url": {"url": url}}] * 2]

    async def render():
        renderer, settings = Renderer(load("smolvlm")), Settings(model_names=("m",))
        async with service_module.Service(renderer, TokenizerPool(renderer), settings) as service:
            for content in (parts[:1], parts):
                messages = [{"role": "user", "content": content}]
                await service.chat_prompt(messages, {}, Room(), Extras(add_special_tokens=False), 9)

    asyncio.run(render())
    assert weights == [9, 9 + 2 * 32 * 1024]
