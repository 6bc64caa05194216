"""The list of served models. OpenAI and Anthropic have it at one path, in different shapes."""

import time
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct, structs

from tokenlane.api.fields import Object
from tokenlane.api.route import Call, Route


class ModelCard(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "tokenlane"
    root: str
    parent: str | None
    max_model_len: int | None
    permission: tuple[Object, ...] = ()


class AnthropicModelCard(ModelCard, kw_only=True):
    """It keeps OpenAI's fields, for a client that sends both vendors' headers."""

    type: Literal["model"] = "model"
    display_name: str
    created_at: datetime
    lifecycle: Literal["active"] = "active"
    max_input_tokens: int | None


class ModelList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class AnthropicModelList(ModelList, kw_only=True):
    has_more: bool = False
    first_id: str
    last_id: str


async def models(call: Call, _: None) -> ModelList:
    """The names that the model is served under."""
    await call.model.refresh()
    names = [*call.model.settings.model_names, *call.model.adapters]
    cards = [_card(call, name) for name in names]
    if _is_from_anthropic_client(call):
        return AnthropicModelList(data=cards, first_id=names[0], last_id=names[-1])
    return ModelList(data=cards)


async def one_model(call: Call, _: None) -> ModelCard:
    """One entry of /v1/models."""
    call.model.check_model(call.path_tail)
    return _card(call, call.path_tail or call.model.name)


def _is_from_anthropic_client(call: Call) -> bool:
    return b"anthropic-version" in call.headers


def _card(call: Call, name: str) -> ModelCard:
    model = call.model
    card = ModelCard(
        id=name,
        created=int(time.time()),
        root=model.name,
        parent=model.name if name in model.adapters else None,
        max_model_len=model.facts.context,
    )
    if not _is_from_anthropic_client(call):
        return card
    return AnthropicModelCard(
        **structs.asdict(card),
        display_name=name,
        created_at=datetime.fromtimestamp(card.created, UTC),
        max_input_tokens=card.max_model_len,
    )


ROUTES = [
    Route("GET", "/v1/models", models, response=ModelList),
    Route("GET", "/v1/models/{id}", one_model, response=ModelCard),
]
