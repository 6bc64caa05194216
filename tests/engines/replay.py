"""An engine on loopback that speaks as the real ones do, and says what it is told to."""

import asyncio
import json
import re
import threading
from contextlib import suppress

_HEAD = (
    b"HTTP/1.1 %d X\r\nretry-after: 7\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n"
)


def event(ids, finish_reason=None, **more):
    choice = {"index": 0, "text": "", "token_ids": ids, "finish_reason": finish_reason, **more}
    return b"data: %b\n\n" % json.dumps({"object": "text_completion", "choices": [choice]}).encode()


def events(ids, finish_reason="stop"):
    return [*(event([token_id]) for token_id in ids[:-1]), event(ids[-1:], finish_reason)]


class ReplayEngine:
    """`script(body)` gives a reply's parts: bytes to send, seconds to wait, or None to crash.

    A first part that is an int is the status.
    """

    def __init__(self, tokenizer, context=8192):
        self.tokenizer, self.context, self.port = tokenizer, context, 0
        self.script, self.bodies, self.sent_bytes = None, [], 0
        self.replies = set()
        # The head of each request that `script` answered, and the answers to other GETs.
        self.heads, self.pages = [], {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        self._thread.start()
        self.listen()
        return self

    def __exit__(self, *exception):
        self.die()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def says(self, text, end=True):
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        ids += [max(self.tokenizer.end_ids)] if end else []
        self.script = lambda body: events(ids, "stop" if end else "length")
        return ids

    def listen(self):
        self._server = self._run(
            asyncio.start_server(self._serve, "127.0.0.1", self.port, backlog=1024)
        )
        self.port = self._server.sockets[0].getsockname()[1]

    def die(self):
        async def end():
            self._server.close()
            for task in (tasks := list(self.replies)):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self._run(end())

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _serve(self, reader, writer):
        with suppress(OSError, EOFError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            size = re.search(r"(?i)content-length: (\d+)", head)
            body = json.loads(await reader.readexactly(int(size[1]))) if size else None
            count = len(self.bodies)
            parts = self._parts(head.split()[1], body)
            self.heads += [head] * (len(self.bodies) - count)
            reply = asyncio.create_task(self._send(writer, parts))
            self.replies.add(reply)
            reply.add_done_callback(self.replies.discard)
            reply.add_done_callback(lambda _: writer.close())
            try:
                await reader.read()
            finally:
                reply.cancel()
        writer.close()

    def _parts(self, path, body):
        if path in self.pages:
            answer = self.pages[path]
        elif path == "/detokenize":
            if max(body["tokens"]) >= self.tokenizer.vocab_size:
                return [400, b"{}"]
            answer = dict.fromkeys(
                ("prompt", "content", "text"), self.tokenizer.decode(body["tokens"])
            )
        elif body is None:
            answer = {
                "data": [{"max_model_len": self.context}],
                "default_generation_settings": {"n_ctx": self.context},
            }
        else:
            self.bodies.append(body)
            return self.script(body)
        return [json.dumps(answer).encode()]

    async def _send(self, writer, parts):
        status = parts[0] if isinstance(parts, list) and type(parts[0]) is int else 200
        writer.write(_HEAD % status)
        with suppress(OSError):
            for part in parts:
                if part is None:
                    return
                if type(part) is float:
                    await asyncio.sleep(part)
                elif type(part) is bytes:
                    writer.write(b"%x\r\n%b\r\n" % (len(part), part))
                    self.sent_bytes += len(part)
                    await writer.drain()
            writer.write(b"0\r\n\r\n")
