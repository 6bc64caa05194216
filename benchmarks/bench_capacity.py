"""The most tokens a second that a server relays before their delay grows.

The engine and the clients share the machine with the server, so the clients do little: a few read
each token as it comes, and the others leave theirs in their sockets, which have room for them.
"""

import resource
import selectors
import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from benchmarks.bench_generate import CHAT, serving
from benchmarks.harness import Row
from benchmarks.servers import HEAD, Server, body_of, with_long_context
from benchmarks.stand_in import STEP_SECONDS, StandIn, stand_in
from tokenlane import Tokenizer

STEPS = 200
# The first steps also begin each stream, and do not count.
SETTLING_STEPS = 75
WATCHED_STREAMS = 16
# The numbers of streams that are tried are multiples of this.
STREAMS_APART = 50
MOST_STREAMS = 4000
_WORD = b" blue"
_BODY = body_of(
    {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "max_tokens": 999}
)


def run(model: Path) -> Iterator[Row]:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4 * MOST_STREAMS), hard))
    ids = Tokenizer.load(model).encode(_WORD.decode(), add_special_tokens=False) * 2 * STEPS
    with with_long_context(model) as folder, stand_in(folder) as engine:
        rates = []
        for processes in (1, 2):
            with serving(folder, engine, "--api-server-count", processes) as server:
                rates.append(most_tokens(engine, server, ids))
    yield Row("The most, with two processes", rates[1], "one process", rates[0], "tokens/s")


def most_tokens(engine: StandIn, server: Server, ids: list[int]) -> float:
    """A load is kept up with if half of the tokens arrive before the engine's next step is due."""
    streams = 0
    failures = 0
    while failures < 2 and streams < MOST_STREAMS:
        if delay(engine, server, ids, streams + STREAMS_APART) < STEP_SECONDS:
            streams += STREAMS_APART
            failures = 0
        else:
            failures += 1
    return streams / STEP_SECONDS


def delay(engine: StandIn, server: Server, ids: list[int], count: int) -> float:
    """The median time from a step's being due to its token's arrival, with so many streams."""
    start = round((time.monotonic() + 1 + count / 500) / STEP_SECONDS) * STEP_SECONDS
    engine.says(ids, start)
    with ExitStack() as stack:
        clients = [stack.enter_context(_asking(server)) for _ in range(count)]
        watched = stack.enter_context(selectors.DefaultSelector())
        for client in clients[:: count // WATCHED_STREAMS]:
            watched.register(client, selectors.EVENT_READ, [])
        end = start + STEPS * STEP_SECONDS
        while time.monotonic() < end:
            for key, _ in watched.select(STEP_SECONDS):
                with suppress(BlockingIOError):
                    key.data.extend([time.monotonic()] * key.fileobj.recv(2**16).count(_WORD))
        # A token that has not come yet is at least as late as the end.
        arrivals = [key.data + [end] * STEPS for key in watched.get_map().values()]
    steps = range(SETTLING_STEPS, STEPS)
    return statistics.median(
        times[n] - start - n * STEP_SECONDS for times in arrivals for n in steps
    )


def _asking(server: Server) -> socket.socket:
    client = socket.create_connection(("127.0.0.1", server.port))
    client.sendall(HEAD % (CHAT.encode(), len(_BODY)) + _BODY)
    client.setblocking(False)
    return client
