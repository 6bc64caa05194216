"""The routes that describe the server and its model."""

import time
from contextlib import suppress
from importlib import metadata
from typing import Literal

from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from tokenlane.chat.renderer import source_of
from tokenlane.errors import InvalidInput, PoolError
from tokenlane.pool.pool import problem_of
from tokenlane.server.api.fields import Object
from tokenlane.server.routing import Call, Route
from tokenlane.service.model import ServedModel
from tokenlane.tokenizer.tokenizer import core_of


class ModelCard(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "tokenlane"
    root: str
    parent: str | None
    max_model_len: int | None
    permission: tuple[Object, ...] = ()


class ModelList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ModelCard]


async def models(call: Call, _: None) -> ModelList:
    """The names that the model is served under."""
    await call.model.refresh()
    names = [*call.model.settings.model_names, *call.model.adapters]
    return ModelList(data=[_card(call.model, name) for name in names])


async def one_model(call: Call, _: None) -> ModelCard:
    """One entry of /v1/models."""
    call.model.check_model(call.path_tail)
    return _card(call.model, call.path_tail or call.model.name)


def _card(model: ServedModel, name: str) -> ModelCard:
    return ModelCard(
        id=name,
        created=int(time.time()),
        root=model.name,
        parent=model.name if name in model.adapters else None,
        max_model_len=model.facts.context,
    )


async def tokenizer_info(call: Call, _: None) -> Object:
    """The tokenizer's settings, added tokens and chat template."""
    renderer = call.model.renderer
    core = core_of(renderer.tokenizer)
    settings = {
        key: value for key, value in core.info.tokenizer_config.items() if not key.endswith("_file")
    }
    info = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **settings,
        **core.info.named_tokens,
        "added_tokens_decoder": {token.id: token.content for token in core.added.values()},
        "vocab_size": core.vocab_size,
        "name_or_path": call.model.name,
        "backend": core.backend.name,
    }
    with suppress(InvalidInput):  # The model may have no template.
        info["chat_template"] = source_of(renderer, None, has_tools=False)
    return info


async def health(call: Call, _: None) -> Response:
    """200 while the server can take requests, even if its engine is down. 503 with no worker."""
    if call.model.tokenizer and (problem := problem_of(call.model.pool)):
        raise PoolError(problem)
    return Response()


async def ready(call: Call, _: None) -> Response:
    """As /health, and 200 only while the engine answers and has the model's vocabulary."""
    if call.model.link:
        await call.model.link.probe()
    return await health(call, None)


async def version(call: Call, _: None) -> Object:
    """The version of tokenlane."""
    return {"version": metadata.version("tokenlane")}


async def metrics(call: Call, _: None) -> Response:
    """Counters and gauges in Prometheus's text format."""
    return Response(await call.metrics.text(), media_type=CONTENT_TYPE_LATEST)


ROUTES = [
    Route("GET", "/v1/models", models, response=ModelList),
    Route("GET", "/v1/models/{id}", one_model, response=ModelCard),
    Route("GET", "/tokenizer_info", tokenizer_info, response=Object),
    Route("GET", "/health", health, public=True, media_types=()),
    Route("GET", "/ready", ready, public=True, media_types=()),
    Route("GET", "/version", version, response=Object, public=True),
    Route("GET", "/metrics", metrics, public=True, media_types=("text/plain",)),
]
