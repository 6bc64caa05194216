"""An engine that both servers can stand before: vLLM's completions for ours, and gRPC for vllm-rs.

As a GPU does, it gives a token to every open reply at each step. It honours `stream_interval` as
vLLM does. It runs in a process of its own, and says what it was last told through `POST /script`.
"""

import asyncio
import json
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import h2.settings
import httptools
import httpx2
import uvloop

from benchmarks.harness import ROOT
from benchmarks.servers import CONTEXT
from tokenlane import Tokenizer

STEP_SECONDS = 0.02
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_GRPC_HEAD = [(":status", "200"), ("content-type", "application/grpc")]
_UNIMPLEMENTED = "12"


class StandIn:
    """How a benchmark reaches the engine."""

    def __init__(self, http: socket.socket, grpc: socket.socket) -> None:
        self.url, self.grpc_url = (f"http://127.0.0.1:{s.getsockname()[1]}" for s in (http, grpc))

    def says(self, ids: Sequence[int], start: float = 0) -> None:
        """No reply gets a token before `start`, by the monotonic clock."""
        script = {"ids": ids, "start": start}
        httpx2.post(f"{self.url}/script", json=script, trust_env=False, timeout=60)


@contextmanager
def stand_in(model: Path) -> Iterator[StandIn]:
    with (
        socket.create_server(("127.0.0.1", 0)) as http,
        socket.create_server(("127.0.0.1", 0)) as grpc,
    ):
        files = [http.fileno(), grpc.fileno()]
        command = [sys.executable, "-m", __name__, str(model), *map(str, files)]
        with subprocess.Popen(command, cwd=ROOT, pass_fds=files) as process:
            try:
                yield StandIn(http, grpc)
            finally:
                process.terminate()


class Reply(ABC):
    def __init__(self, ids: list[int], interval: int = 1) -> None:
        self._ids = ids
        self._interval = interval
        self._sampled = 0
        self._sent = 0

    def step(self) -> bool:
        """Sample one more id, and say whether it was the last."""
        self._sampled += 1
        is_last = self._sampled == len(self._ids)
        if is_last or not self._sent or self._sampled - self._sent >= self._interval:
            self.send(tuple(self._ids[self._sent : self._sampled]), is_last)
            self._sent = self._sampled
        return is_last

    @abstractmethod
    def send(self, ids: tuple[int, ...], is_last: bool) -> None: ...


class Engine:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.ids: list[int] = []
        self.start = 0.0
        # The open replies, in the order in which they came.
        self.replies: dict[Reply, None] = {}
        self.grpc_connections: set[Grpc] = set()

    def ids_after(self, prompt: list[int]) -> list[int]:
        """A server may resume a reply, with the ids so far at the end of its prompt."""
        if self.ids[0] in prompt:
            sampled = prompt[len(prompt) - 1 - prompt[::-1].index(self.ids[0]) :]
            if sampled == self.ids[: len(sampled)]:
                return self.ids[len(sampled) :]
        return self.ids

    async def run(self) -> None:
        """Steps fall on multiples of their length, and none is left out if one comes late."""
        for number in count(round(time.monotonic() / STEP_SECONDS)):
            await asyncio.sleep(number * STEP_SECONDS - time.monotonic())
            if number < round(self.start / STEP_SECONDS):
                continue
            for reply in [reply for reply in self.replies if reply.step()]:
                del self.replies[reply]
            for connection in self.grpc_connections:
                connection.flush()


class Http(asyncio.Protocol):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._parser = httptools.HttpRequestParser(self)
        self._reply: Reply | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self._engine.replies.pop(self._reply, None)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._url = url
        self._body = b""

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        engine = self._engine
        body = json.loads(self._body or b"{}")
        answer: dict[str, object] = {"data": [{"id": "m", "max_model_len": CONTEXT}]}
        if self._url.endswith(b"/v1/completions"):
            self._transport.write(_STREAM_HEAD)
            self._reply = HttpReply(engine, self._transport, body)
            engine.replies[self._reply] = None
            return
        if self._url.endswith(b"/script"):
            engine.ids, engine.start = body["ids"], body["start"]
        elif self._url.endswith(b"/detokenize"):
            answer = {"prompt": engine.tokenizer.decode(body["tokens"])}
        data = json.dumps(answer).encode()
        self._transport.write(
            b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(data), data)
        )


class HttpReply(Reply):
    def __init__(self, engine: Engine, transport: asyncio.Transport, body: dict) -> None:
        super().__init__(engine.ids_after(body["prompt"]), body.get("stream_interval") or 1)
        self._tokenizer = engine.tokenizer
        self._transport = transport
        # vLLM repeats the prompt in its first event.
        self._prompt = tuple(body["prompt"])

    def send(self, ids: tuple[int, ...], is_last: bool) -> None:
        if not self._transport.is_closing():
            self._transport.write(_chunks(self._tokenizer, ids, self._prompt, is_last))
            self._prompt = None


@cache
def _chunks(
    tokenizer: Tokenizer, ids: tuple[int, ...], prompt: tuple[int, ...] | None, is_last: bool
) -> bytes:
    head = {"id": f"cmpl-{0:016}", "object": "text_completion", "created": 2**30, "model": "m"}
    choice = {
        "index": 0,
        "text": tokenizer.decode(list(ids)),
        "logprobs": None,
        "finish_reason": "stop" if is_last else None,
        "stop_reason": None,
        "prompt_token_ids": prompt,
        "token_ids": ids,
    }
    events = [head | {"choices": [choice], "usage": None}]
    if is_last:
        events.append(head | {"choices": [], "usage": {"prompt_tokens_details": None}})
    parts = [b"data: %b\n\n" % json.dumps(e, separators=(",", ":")).encode() for e in events]
    if is_last:
        parts += [b"data: [DONE]\n\n", b""]
    return b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in parts)


class Grpc(asyncio.Protocol):
    """The field numbers are those of `rust/proto/inference.proto` in vLLM."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._h2 = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        self._paths: dict[int, bytes] = {}
        self._bodies: dict[int, bytes] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._engine.grpc_connections.add(self)
        self._h2.initiate_connection()
        self._h2.update_settings({h2.settings.SettingCodes.MAX_CONCURRENT_STREAMS: 2**16})
        self.flush()

    def connection_lost(self, error: Exception | None) -> None:
        self._engine.grpc_connections.discard(self)

    def data_received(self, data: bytes) -> None:
        for event in self._h2.receive_data(data):
            if isinstance(event, h2.events.RequestReceived):
                self._paths[event.stream_id] = dict(event.headers)[b":path"]
                self._bodies[event.stream_id] = b""
            elif isinstance(event, h2.events.DataReceived):
                self._bodies[event.stream_id] += event.data
                self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, h2.events.StreamEnded):
                self._answer(event.stream_id)
        self.flush()

    def send(self, stream: int, message: bytes, is_last: bool = False) -> None:
        with suppress(h2.exceptions.StreamClosedError):
            self._h2.send_data(stream, b"\0" + len(message).to_bytes(4) + message)
            if is_last:
                self._h2.send_headers(stream, [("grpc-status", "0")], end_stream=True)

    def flush(self) -> None:
        self._transport.write(self._h2.data_to_send())

    def _answer(self, stream: int) -> None:
        path, body = self._paths.pop(stream), self._bodies.pop(stream)
        if path.startswith(b"/vllm.Control/"):
            head = [*_GRPC_HEAD, ("grpc-status", _UNIMPLEMENTED)]
            self._h2.send_headers(stream, head, end_stream=True)
            return
        self._h2.send_headers(stream, _GRPC_HEAD)
        if path.startswith(b"/grpc.health."):
            self.send(stream, _field(1, 1))
            return
        prompt = _find_field(_find_field(body[5:], 4), 1)
        size = sum(byte < 0x80 for byte in prompt)
        self.send(stream, _field(1, _field(1, size) + _field(2, prompt)))
        self._engine.replies[GrpcReply(self._engine.ids, self, stream)] = None


class GrpcReply(Reply):
    def __init__(self, ids: list[int], connection: Grpc, stream: int) -> None:
        super().__init__(ids)
        self._connection = connection
        self._stream = stream

    def send(self, ids: tuple[int, ...], is_last: bool) -> None:
        outputs = _field(3, len(ids)) + _field(4, b"".join(map(_varint, ids)))
        if is_last:
            outputs += _field(8, _field(1, len(self._ids)) + _field(2, 2))
        self._connection.send(self._stream, _field(2, outputs), is_last)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _find_field(message: bytes, number: int) -> bytes:
    """Fields come in the order of their numbers, and those up to the prompt all have a length."""
    data = iter(message)

    def varint() -> int:
        byte = next(data)
        return byte if byte < 0x80 else byte & 0x7F | varint() << 7

    while True:
        found = varint() >> 3
        value = bytes(next(data) for _ in range(varint()))
        if found == number:
            return value


async def _serve(model: str, http_file: str, grpc_file: str) -> None:
    engine = Engine(Tokenizer.load(model))
    listen = asyncio.get_running_loop().create_server
    await listen(lambda: Http(engine), sock=socket.socket(fileno=int(http_file)), backlog=4096)
    await listen(lambda: Grpc(engine), sock=socket.socket(fileno=int(grpc_file)))
    await engine.run()


if __name__ == "__main__":
    uvloop.run(_serve(*sys.argv[1:]))
