"""`ChatModel`: a model and its engine for a Python program, on the path that the routes take."""

import os
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

from starlette.types import ASGIApp, Receive, Scope, Send

from tokenlane.errors import InvalidInput, UnknownEpisode
from tokenlane.generation.episodes.episode import Episode as RecordedEpisode
from tokenlane.generation.episodes.episode import Options
from tokenlane.generation.episodes.sequences import sequences_of
from tokenlane.generation.model import ServedModel
from tokenlane.once import Once
from tokenlane.server.app import App
from tokenlane.server.cors import with_cors
from tokenlane.server.direct import ChatReply, ChatStream, DirectCall
from tokenlane.server.parts import ServerParts, load_parts, read_keywords


class ChatModel:
    """Use it as `async with ChatModel(...) as llm`, on one event loop."""

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        """The keywords are the flags of `tokenlane serve`, such as `engine` and `engine_url`.

        A flag that is JSON takes a dict, and one that can be repeated takes a list. A flag for a
        socket, such as `port`, raises `InvalidInput`.

        This loads the tokenizer. Entering the block starts the pool and reaches the engine.
        """
        self._set_up(load_parts(os.fspath(model), *read_keywords(flags)))

    def _set_up(self, parts: ServerParts) -> None:
        self._served = served = ServedModel(parts.renderer, parts.pool, parts.settings)
        self._app = app = Once(lambda: App(served, parts.http))
        self._with_cors = Once(lambda: with_cors(app(), parts.http))
        self._is_open = False

    async def __aenter__(self) -> Self:
        if self._is_open:
            raise InvalidInput("The ChatModel is open already. Enter it once, and share it.")
        await self._served.__aenter__()
        self._is_open = True
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Replies that are still running fail."""
        self._is_open = False
        await self._served.__aexit__()

    async def chat(self, messages: Sequence[object], **fields: Any) -> ChatReply:
        """The reply to OpenAI-style messages. The keywords are a chat request's other fields."""
        return await self._request(messages, fields).reply()

    def stream(self, messages: Sequence[object], **fields: Any) -> ChatStream:
        """As `chat`, for `async for delta in ...`. Leaving the loop cancels the engine's work."""
        return ChatStream(self._request(messages, fields))

    def episode(self, keep_history: bool = False, *, routed_experts: bool = False) -> "Episode":
        """A new episode. The options are those of `PUT /episodes/{id}`.

        If there is no API key, `asgi()` also serves it at `/episodes/{episode.id}`.
        """
        options = Options(keep_history=bool(keep_history), routed_experts=bool(routed_experts))
        return Episode(self, options)

    def asgi(self) -> ASGIApp:
        """All of the server's routes, to mount in an application that has entered this model.

        A server that runs it directly enters the model itself, through ASGI's lifespan.
        """
        routes = self._with_cors()

        async def application(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                await routes(_below_mount(scope), receive, send)
            elif scope["type"] == "lifespan":
                await self._live(receive, send)
            else:
                await send({"type": "websocket.close"})

        return application

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        is_ours = not self._is_open
        try:
            if is_ours:
                await self.__aenter__()
        except Exception as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        try:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        finally:
            if is_ours:
                await self.__aexit__()
        await send({"type": "lifespan.shutdown.complete"})

    def _request(
        self,
        messages: Sequence[object],
        fields: dict[str, Any],
        find_episode: Callable[[], RecordedEpisode] | None = None,
    ) -> DirectCall:
        if not self._is_open:
            raise InvalidInput("The ChatModel is not open. Use it inside `async with`.")
        return DirectCall(self._served, messages, fields, find_episode)


class Episode:
    """A conversation that keeps its sampled ids. Get one from `ChatModel.episode`.

    Its memory is freed by `close`, or once nothing refers to it.
    """

    # If `asgi()` has no keys, it offers this episode as `/episodes/{id}` too.
    id: str

    def __init__(self, model: ChatModel, options: Options) -> None:
        self.id = uuid.uuid4().hex
        self._model = model
        self._store = model._served.episodes
        self._name = model._served.episode_name(self.id)
        model._served.open_episode(self.id, options)
        weakref.finalize(self, self._store.abandon, self._name)

    async def chat(self, messages: Sequence[object], **fields: Any) -> ChatReply:
        """As `ChatModel.chat`. Send the whole conversation each time."""
        return await self._model._request(messages, fields, self._find).reply()

    def stream(self, messages: Sequence[object], **fields: Any) -> ChatStream:
        """As `ChatModel.stream`."""
        return ChatStream(self._model._request(messages, fields, self._find))

    def sequences(self) -> list[dict[str, Any]]:
        """The sequences so far, as `GET /episodes/{id}` gives them."""
        return list(sequences_of(self._find()))

    def close(self) -> None:
        with suppress(UnknownEpisode):
            self._store.delete(self._name)

    def _find(self) -> RecordedEpisode:
        return self._store.get(self._name)


def model_of(parts: ServerParts) -> ChatModel:
    """For the rest of the package: the model of a server, whose parts are loaded already."""
    model = ChatModel.__new__(ChatModel)
    model._set_up(parts)
    return model


def insides_of(model: ChatModel) -> tuple[ServedModel, App, ASGIApp]:
    """For our own server. The last is `asgi()` without what only other servers need."""
    return model._served, model._app(), model._with_cors()


def _below_mount(scope: Scope) -> Scope:
    """A framework leaves the path at which it has mounted an application on each request's."""
    mount = scope.get("root_path")
    if mount and scope["path"].startswith(mount + "/"):
        return {**scope, "path": scope["path"].removeprefix(mount)}
    return scope
