"""A server with an engine, as the openai client sees it."""

import functools
import socket
import time
import warnings
from contextlib import contextmanager

from tests.engines.replay import ReplayEngine
from tests.serving import serve
from tests.support import folder, load

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class Front:
    """Options that the client does not know go into the body as they are."""

    def __init__(self, server, engine=None):
        self.server, self.engine = server, engine

    @functools.cached_property
    def client(self):
        import openai

        url = self.server.base_url.join("/v1")
        return openai.OpenAI(base_url=str(url), api_key="none", max_retries=0)

    @functools.cached_property
    def anthropic_client(self):
        import anthropic

        url = str(self.server.base_url)
        return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)

    def chat(self, messages=QUESTION, stream=False, **options):
        create = self.client.chat.completions.create
        return create(model="", messages=messages, stream=stream, extra_body=options)

    def complete(self, prompt, stream=False, **options):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            create = self.client.completions.create
            return create(model="", prompt=prompt, stream=stream, extra_body=options)

    def content(self, *args, **options):
        return self.chat(*args, **options).choices[0].message.content

    def deltas(self, *args, **options):
        chunks = self.chat(*args, stream=True, **options)
        return [chunk.choices[0].delta.content or "" for chunk in chunks]

    def settles(self):
        """Wait until no request, reply or connection to the engine is left."""
        gauges = ("tokenlane_requests_in_flight", "tokenlane_generations_in_flight")
        eventually(lambda: not any(map(self.server.metric, gauges)))
        eventually(lambda: not (self.engine and self.engine.replies))


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def replayed(model, *flags, files=None, kind="vllm"):
    files = files or folder(model)
    with (
        ReplayEngine(load(model)) as engine,
        serve(files, "--engine", kind, "--engine-url", engine.url, *flags) as server,
    ):
        yield Front(server, engine)
        assert "Traceback" not in server.log.read_text()
