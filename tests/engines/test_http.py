import asyncio

import pytest

from tokenlane import EngineError, InvalidInput
from tokenlane.engines.http import Http


def call(answer, api_key=None):
    """What a call gives if a server answers with these bytes, and the head of its request."""
    heads = []

    async def serve(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(answer)
        writer.close()

    async def run():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/proxy/v1/"
            return await Http("engine", url, api_key).call("/props", None, list[int])

    return asyncio.run(run()), heads[0]


@pytest.mark.parametrize(
    "rest",
    [
        b"content-length: 3\r\n\r\n[7]",
        b"transfer-encoding: chunked\r\n\r\n1\r\n[\r\n2\r\n7]\r\n0\r\n\r\n",
        b"\r\n[7]",
    ],
)
def test_a_body_may_end_in_any_of_the_three_ways(rest):
    value, head = call(b"HTTP/1.1 200 OK\r\n" + rest, api_key="secret")
    assert value == [7]
    assert head.startswith(b"GET /proxy/props HTTP/1.1\r\n")
    assert b"\r\nauthorization: Bearer secret\r\n" in head


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"", "closed before"),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n[7]", "closed before"),
        (b"SSH-2.0\r\n", "connection to engine"),
        (b"HTTP/1.1 401 No\r\n\r\nwrong key", "401: wrong key"),
        (b"HTTP/1.1 200 OK\r\n\r\n<html>", "another program"),
    ],
)
def test_a_broken_answer_is_an_engine_error(answer, cause):
    with pytest.raises(EngineError, match=cause):
        call(answer)


def test_a_key_cannot_add_a_header():
    with pytest.raises(InvalidInput, match="--engine-api-key"):
        call(b"", api_key="a\r\nb: c")
