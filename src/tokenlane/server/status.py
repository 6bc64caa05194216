"""The routes that describe the server and its model."""

from contextlib import suppress
from importlib import metadata

from starlette.responses import Response

from tokenlane.api.fields import Object
from tokenlane.api.route import Call, Route
from tokenlane.chat.renderer import source_of
from tokenlane.errors import InvalidInput, PoolError
from tokenlane.pool.pool import problem_of
from tokenlane.tokenizer.tokenizer import core_of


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


ROUTES = [
    Route("GET", "/tokenizer_info", tokenizer_info, response=Object),
    Route("GET", "/health", health, public=True, media_types=()),
    Route("GET", "/ready", ready, public=True, media_types=()),
    Route("GET", "/ping", ready, public=True, also_post=True, media_types=()),
    Route("GET", "/version", version, response=Object, public=True),
]
