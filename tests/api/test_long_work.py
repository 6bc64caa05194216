"""Where the work of a long request runs. The `neighbours` benchmark measures what that gains."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from tests.support import load
from tokenlane import Renderer
from tokenlane.api import translation
from tokenlane.api.body import read_body
from tokenlane.api.json_parts import encode
from tokenlane.api.messages.read import CountTokensRequest, read_messages
from tokenlane.api.reading import Reader
from tokenlane.api.responses.read import ResponsesRequest, read_responses
from tokenlane.api.route import Call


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
