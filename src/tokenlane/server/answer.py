"""Sending a completion, whole or as a stream, for as long as its client is there."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import msgspec
from msgspec import UNSET
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenlane.errors import TokenlaneError
from tokenlane.prompt import count_ids
from tokenlane.server.errors import http_error
from tokenlane.server.shapes import (
    Choice,
    Completion,
    chat_logprobs,
    message_of,
    text_logprobs,
    usage_of,
)
from tokenlane.server.wire import ChatRequest, CompletionRequest, Object
from tokenlane.server.wishes import in_request_terms
from tokenlane.service.completion import Job, Update, complete
from tokenlane.service.service import Service

# How long after the request's deadline a client may still read how it ended.
LAST_READ_SECONDS = 30.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
_encode = msgspec.json.Encoder().encode


class Answer(Response):
    """Nothing is sent before the engine's first step, so a refusal is still an error status."""

    def __init__(
        self,
        service: Service,
        request: ChatRequest | CompletionRequest,
        request_id: str,
        jobs: list[Job],
        echoes: Sequence[str] = (),
    ) -> None:
        """`echoes` has the text that each choice begins with, if there is such."""
        self.status_code = 200
        self._service, self._request, self._id = service, request, request_id
        self._jobs, self._echoes, self._created = jobs, echoes, int(time.time())
        self._chat = request if isinstance(request, ChatRequest) else None
        self._kind = "chat.completion" if self._chat else "text_completion"
        self._gives_ids = request.return_token_ids or service.tokenizer is None
        self.prompt_tokens = sum(count_ids(job.prompt) for job in jobs[:: request.n or 1])
        self._sent_tokens = 0
        # For each choice that has begun, where its next token's text starts.
        self._offsets: dict[int, int] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending, leaving = asyncio.create_task(self._send(send)), asyncio.ensure_future(receive())
        seconds = self._service.settings.request_seconds + LAST_READ_SECONDS
        try:
            # The body has been read, so the one message left is the disconnect.
            await asyncio.wait([sending, leaving], timeout=seconds, return_when="FIRST_COMPLETED")
        finally:
            sending.cancel()
            leaving.cancel()
            await asyncio.wait([sending])
        if sending.cancelled():
            self.status_code = 499
        else:
            sending.result()

    async def _send(self, send: Send) -> None:
        async with aclosing(complete(self._service, self._jobs)) as batches:
            try:
                updates = await (_first if self._request.stream else _whole)(batches)
            except TokenlaneError as error:
                failure = http_error(in_request_terms(error, self._request))
                self.status_code, body = failure.status, _encode(failure.body)
            else:
                if self._request.stream:
                    body = await self._stream(send, updates, batches)
                else:
                    body = _encode(self._completion(updates))
        if not (self._request.stream and self.status_code == 200):
            headers = [
                (b"content-type", b"application/json"),
                (b"content-length", b"%d" % len(body)),
            ]
            await send(
                {"type": "http.response.start", "status": self.status_code, "headers": headers}
            )
        await send({"type": "http.response.body", "body": body})

    async def _stream(
        self, send: Send, updates: list[Update], batches: AsyncGenerator[list[Update], None]
    ) -> bytes:
        """Send all but the stream's end, and give that."""
        options = self._request.stream_options or {}
        counts_always = options.get("include_usage") and options.get("continuous_usage_stats")
        if self._chat:
            self._kind += ".chunk"
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while updates:
            body = b""
            for update in updates:
                is_first = not self._offsets
                chunk = self._around([self._choice(update)], is_first)
                chunk.usage = self._usage() if counts_always else None
                body += b"data: %b\n\n" % _encode(chunk)
            await send({"type": "http.response.body", "body": body, "more_body": True})
            updates = await anext(batches, [])
        if not options.get("include_usage"):
            return b"data: [DONE]\n\n"
        chunk = self._around([], is_first=False)
        chunk.usage = self._usage()
        return b"data: %b\n\ndata: [DONE]\n\n" % _encode(chunk)

    def _completion(self, updates: list[Update]) -> Completion:
        completion = self._around([self._choice(update) for update in updates], is_first=True)
        completion.usage = self._usage()
        return completion

    def _around(self, choices: list[Choice], is_first: bool) -> Completion:
        completion = Completion(
            id=self._id,
            object=self._kind,
            created=self._created,
            model=self._service.model_name,
            choices=choices,
            usage=None,
        )
        if is_first and self._chat:
            prompt = self._jobs[0].prompt
            completion.prompt_token_ids = prompt.ids if self._gives_ids else UNSET
            completion.dropped_messages = prompt.dropped or UNSET
        return completion

    def _choice(self, update: Update) -> Choice:
        index, job = update.choice, self._jobs[update.choice]
        self._sent_tokens += len(update.ids)
        choice = Choice(
            index=index,
            logprobs=None,
            finish_reason=update.finish_reason,
            stop_reason=update.stop_reason,
            token_ids=update.ids if self._gives_ids else None,
        )
        is_first, is_scored = index not in self._offsets, job.sampling.logprobs is not None
        offset = self._offsets.setdefault(index, 0)
        if self._chat:
            message = message_of(update.output, self._chat, bool(self._chat.stream))
            if is_first:
                message["role"] = "assistant"
            if self._chat.stream:
                choice.delta = {key: value for key, value in message.items() if value is not None}
            else:
                choice.message = message
            choice.logprobs = chat_logprobs(update.scores) if is_scored else None
            return choice
        choice.text = (
            self._echoes[index] + update.output if is_first and self._echoes else update.output
        )
        if is_first and self._request.return_token_ids:
            choice.prompt_token_ids = job.prompt.ids
        if is_scored:
            choice.logprobs, self._offsets[index] = text_logprobs(update.scores, offset)
        return choice

    def _usage(self) -> Object:
        return usage_of(self.prompt_tokens, self._sent_tokens)


async def _first(batches: AsyncGenerator[list[Update], None]) -> list[Update]:
    """The first updates of a stream, unless it fails before it has anything to say."""
    updates = await anext(batches)
    if updates[0].error:
        raise updates[0].error
    return updates


async def _whole(batches: AsyncGenerator[list[Update], None]) -> list[Update]:
    """One update for each choice, which holds all of its own."""
    by_choice: dict[int, list[Update]] = {}
    async for updates in batches:
        for update in updates:
            if update.error:
                raise update.error
            by_choice.setdefault(update.choice, []).append(update)
    return [_joined(by_choice[index]) for index in sorted(by_choice)]


def _joined(updates: list[Update]) -> Update:
    outputs = [update.output for update in updates]
    is_text = isinstance(outputs[0], str)
    return updates[-1]._replace(
        output="".join(outputs) if is_text else [delta for deltas in outputs for delta in deltas],
        ids=[token_id for update in updates for token_id in update.ids],
        scores=[scores for update in updates for scores in update.scores],
    )
