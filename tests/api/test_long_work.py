"""Where the work of a long request runs. The `neighbours` benchmark measures what that gains."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from tests.support import folder, load
from tokenlane import Renderer, Step, TokenizerPool
from tokenlane.api import translation
from tokenlane.api.body import read_body
from tokenlane.api.json_parts import encode
from tokenlane.api.messages.read import CountTokensRequest, read_messages
from tokenlane.api.reading import Reader
from tokenlane.api.responses.read import ResponsesRequest, read_responses
from tokenlane.api.route import Call
from tokenlane.generation.model import ServedModel
from tokenlane.generation.settings import Settings
from tokenlane.grammar import compiler


@pytest.mark.parametrize(("count", "is_inline"), [(20, True), (1000, False)])
@pytest.mark.parametrize(
    ("key", "kind", "read"),
    [("input", ResponsesRequest, read_responses), ("messages", CountTokensRequest, read_messages)],
)
def test_a_long_history_is_translated_off_the_loop(monkeypatch, key, kind, read, count, is_inline):
    threads = set()

    def noting_encode(message):
        threads.add(threading.current_thread())
        return encode(message)

    async def ask():
        model = SimpleNamespace(renderer=Renderer(load("tiny")), salt_for=lambda salt: salt)
        call = Call(model, [])
        json = encode({key: [{"role": "user", "content": str(n)} for n in range(count)]})
        call.body_bytes = len(json)
        await read(call, await read_body(call, Reader(kind), json))

    monkeypatch.setattr(translation, "encode", noting_encode)
    asyncio.run(ask())
    [thread] = threads
    assert (thread is threading.current_thread()) == is_inline


class OneId:
    async def start(self, *arguments):
        pass

    async def close(self):
        pass

    async def generate(self, *request):
        yield Step([1], "stop")


@pytest.mark.parametrize("engine", [None, f"{__name__}:OneId"])
def test_a_server_that_generates_prepares_for_grammars_before_it_starts(monkeypatch, engine):
    prepared = []
    monkeypatch.setattr(compiler, "_vocabulary", prepared.append)
    renderer = Renderer(load("smollm2"))
    settings = Settings(model_names=(str(folder("smollm2")),), engine_kind=engine)

    async def start():
        async with ServedModel(renderer, TokenizerPool(renderer, size=0), settings):
            assert len(prepared) == bool(engine)

    asyncio.run(start())
