"""What a turn costs inside an episode and on the plain route, and the memory of open episodes.

Two servers get the same conversations, in turns. Their engine is on loopback and sends each id on
its own, with a logprob if it is asked for one. EPISODES in the environment shortens a run.
"""

import asyncio
import json
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import httpx
import psutil

from benchmarks.harness import Row, real_text
from benchmarks.servers import cpu_seconds
from tests.api import agent
from tests.engines.replay import event
from tests.engines.serving import eventually
from tests.serving import serve
from tokenlane import Tokenizer

EPISODES = int(os.environ.get("EPISODES", 1000))
TURNS = 50
CLIENTS = 4
RESULT_CHARS = 300
THOUGHT = agent.thinks("The last one was not it, so I will try the next city on the list.")
REQUEST = b"POST %b/v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b"


class Engine:
    """It keeps its connections and reads no prompt, so that it costs less than the servers do."""

    def __init__(self, ids: list[int]) -> None:
        self._replies = [self._reply(ids, is_scored) for is_scored in (False, True)]

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while head := await reader.readuntil(b"\r\n\r\n"):
                body = await _body(head, reader)
                if head.startswith(b"POST /v1/completions"):
                    writer.write(self._replies[b'"logprobs":0' in body])
                else:
                    status = b"200 OK" if head.startswith(b"GET") else b"404 Not Found"
                    writer.write(b'HTTP/1.1 %b\r\ncontent-length: 11\r\n\r\n{"data":[]}' % status)
        except (OSError, EOFError, asyncio.CancelledError):
            writer.close()

    def _reply(self, ids: list[int], is_scored: bool) -> bytes:
        parts = []
        for count, token_id in enumerate(ids, 1):
            name = f"token_id:{token_id}"
            scores = {"text_offset": [0], "token_logprobs": [-0.6931471824645996], "tokens": [name]}
            scores["top_logprobs"] = [{name: -0.6931471824645996}]
            reason = "stop" if count == len(ids) else None
            parts.append(event([token_id], reason, logprobs=scores if is_scored else None))
        parts.append(b"data: [DONE]\n\n")
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in parts)
        return b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n%b0\r\n\r\n" % chunks


class Side:
    """One server, and the conversations that it has had so far."""

    def __init__(self, server: httpx.Client, count: int, has_episodes: bool) -> None:
        self.server = server
        self.process = psutil.Process(server.process.pid)
        self.cpu = 0.0
        self._paths = [b"/episodes/%d" % n if has_episodes else b"" for n in range(count)]
        self._chats = [[{"role": "user", "content": f"Find city {n}."}] for n in range(count)]
        self._text = real_text()
        # The ids of each conversation, with its latest reply.
        self.lengths = [0] * count

    async def take_turn(self, numbers: range, turn: int) -> None:
        waiting = iter(numbers)

        async def client() -> None:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.server.base_url.port)
            for number in waiting:
                body = json.dumps({"messages": self._chats[number], "tools": [agent.CHAT_TOOL]})
                writer.write(REQUEST % (self._paths[number], len(body), body.encode()))
                answer = await _body(await reader.readuntil(b"\r\n\r\n"), reader)
                self._go_on(number, turn, json.loads(answer))
            writer.close()

        before = cpu_seconds(self.process)
        async with asyncio.timeout(600):
            await asyncio.gather(*(client() for _ in range(CLIENTS)))
        self.cpu += cpu_seconds(self.process) - before

    def bytes_beyond_texts(self) -> float:
        """The cache of texts is the one that the plain routes have too."""
        return self.process.memory_info().rss - self.server.metric("tokenlane_segment_cache_bytes")

    def _go_on(self, number: int, turn: int, answer: dict) -> None:
        message = answer["choices"][0]["message"]
        start = (number * TURNS + turn) * 97 % (len(self._text) - RESULT_CHARS)
        text = f"{number}.{turn} {self._text[start : start + RESULT_CHARS]}"
        following = {"role": "user", "content": text}
        for call in message.get("tool_calls", ()):
            following = {"role": "tool", "tool_call_id": call["id"], "content": text}
        self._chats[number] += [message, following]
        self.lengths[number] = answer["usage"]["total_tokens"]


def run(model: Path) -> Iterable[Row]:
    call = THOUGHT + agent.call("weather", city="Oslo")
    plain, inside, size = asyncio.run(_measure(model, call, EPISODES))
    name = f"CPU a turn, {EPISODES:,} episodes of {TURNS} calls"
    yield Row(name, inside, "plain route", plain, "ms")
    yield Row("Memory an id, beyond the texts", size, "the limit", 32, "bytes")
    # Qwen3's template removes the reasoning before each user message.
    plain, inside, _ = asyncio.run(_measure(model, THOUGHT + "It is Oslo.", EPISODES // 10))
    yield Row("CPU a turn, if each turn forks", inside, "plain route", plain, "ms")


async def _measure(model: Path, reply: str, count: int) -> tuple[float, float, float]:
    """Milliseconds a turn on the plain route and in an episode, and an episode's bytes an id."""
    tokenizer = Tokenizer.load(model)
    engine = Engine([*tokenizer.encode(reply, add_special_tokens=False), max(tokenizer.end_ids)])
    async with await asyncio.start_server(engine.serve, "127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        flags = ("--engine", "vllm", "--engine-url", url, "--trust-engine-vocabulary")
        flags += ("--wait-for-engine",)
        with serve(model, *flags) as first, serve(model, *flags) as second:
            for server in (first, second):
                await asyncio.to_thread(_warm_up, server)
            plain = Side(first, count, has_episodes=False)
            inside = Side(second, count, has_episodes=True)
            before = inside.bytes_beyond_texts()
            for number in range(count):
                second.put(f"/episodes/{number}").raise_for_status()
            for turn in range(TURNS):
                for start in range(0, count, 100):
                    for side in (plain, inside):
                        await side.take_turn(range(start, min(start + 100, count)), turn)
            size = (inside.bytes_beyond_texts() - before) / sum(inside.lengths)
            print(f"An episode has {sum(inside.lengths) // count:,} ids.", file=sys.stderr)
    return 1e3 * plain.cpu / count / TURNS, 1e3 * inside.cpu / count / TURNS, size


def _warm_up(server: httpx.Client) -> None:
    """The first chat that the engine answers builds what all the others use."""
    body = {"messages": [agent.ASK], "tools": [agent.CHAT_TOOL]}
    eventually(lambda: server.post("/v1/chat/completions", json=body).is_success)


async def _body(head: bytes, reader: asyncio.StreamReader) -> bytes:
    size = re.search(rb"(?i)content-length: (\d+)", head)
    return await reader.readexactly(int(size[1])) if size else b""
