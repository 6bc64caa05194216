"""The routes that open, read and delete an episode, and those that chat inside one."""

import asyncio
import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct, structs
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenlane.api.errors import Disconnected, HttpError
from tokenlane.api.fields import Object
from tokenlane.api.json_parts import encode
from tokenlane.api.route import Call, Route
from tokenlane.generation.episodes.episode import Episode, Options
from tokenlane.generation.episodes.sequences import sequences_of

PREFIX = "/episodes/"
PATH = "/episodes/{id}"
# The routes that an episode has too, under its own path.
_INNER_PATHS = (
    "/v1/chat/completions",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/responses",
    "/v1/responses/input_tokens",
    "/v1/models",
    "/v1/models/{id}",
)
_is_id = re.compile(r"[!-~]{1,256}").fullmatch
# A client has so long to read each sequence.
_READ_SECONDS = 60.0


class EpisodeState(Struct):
    id: str
    sequences: list[Object]


async def open_episode(call: Call, options: Options) -> Object:
    """Open an episode under an id of the caller's choice. Doing so again changes nothing."""
    call.model.open_episode(_checked_id(call), options)
    return {"id": call.episode_id, **structs.asdict(options)}


async def read_episode(call: Call, _: None) -> Response:
    """The sequences of an episode, with their masks and logprobs."""
    response = _InParts(_json_parts(call.episode_id, sequences_of(_episode(call))))
    response.raw_headers = [(b"content-type", b"application/json")]
    return response


async def delete_episode(call: Call, _: None) -> Object:
    """Free an episode's memory."""
    call.model.episodes.delete(call.model.episode_name(_checked_id(call)))
    return {"id": call.episode_id, "deleted": True}


def episode_routes(plain_routes: Iterable[Route], server_count: int) -> list[Route]:
    """With several server processes, each of them only says why it cannot work."""
    routes = [
        Route("PUT", PATH, open_episode, Options, Object),
        Route("GET", PATH, read_episode, response=EpisodeState),
        Route("DELETE", PATH, delete_episode, response=Object),
        *(_inside(route) for route in plain_routes if route.path in _INNER_PATHS),
    ]
    return routes if server_count == 1 else list(map(_refused, routes))


def _inside(route: Route) -> Route:
    async def handler(call: Call, body: Any) -> Any:
        call.episode = _episode(call)
        return await route.handler(call, body)

    handler.__name__ = f"{route.handler.__name__}_in_episode"
    handler.__doc__ = f"As {route.path}, inside an episode."
    path = PATH + route.path.replace("{id}", "{model}")
    return dataclasses.replace(route, path=path, handler=handler)


def _refused(route: Route) -> Route:
    async def handler(call: Call, body: Any) -> None:
        raise HttpError(
            400,
            "An episode lives in one process, and with --api-server-count any of several may get "
            "a request. Start servers of one process each, behind a proxy that routes by the "
            "episode's id.",
        )

    handler.__name__ = route.handler.__name__
    return dataclasses.replace(route, handler=handler)


def _episode(call: Call) -> Episode:
    return call.model.episodes.get(call.model.episode_name(_checked_id(call)))


def _checked_id(call: Call) -> str:
    if not _is_id(call.episode_id):
        message = "An episode's id has 1 to 256 characters of ASCII, with no space and no slash."
        raise HttpError(400, message, "id")
    return call.episode_id


def _json_parts(episode_id: str, sequences: Iterator[Object]) -> Iterator[bytes]:
    yield b'{"id":%b,"sequences":[' % encode(episode_id)
    for index, sequence in enumerate(sequences):
        yield b"," * bool(index) + encode(sequence)
    yield b"]}"


class _InParts(Response):
    """Branches repeat what they share, so the whole answer can be far larger than the episode."""

    def __init__(self, parts: Iterator[bytes]) -> None:
        super().__init__()
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            for part in self._parts:
                async with asyncio.timeout(_READ_SECONDS):
                    await send({"type": "http.response.body", "body": part, "more_body": True})
                await asyncio.sleep(0)
        except TimeoutError:
            raise Disconnected from None
        await send({"type": "http.response.body", "body": b""})
