"""Vectors for texts. tokenlane encodes and truncates, and the engine gets ids."""

import math
from collections.abc import Mapping

from msgspec import Struct

from tokenlane.engines.engine import Vector
from tokenlane.errors import InvalidInput
from tokenlane.service.limits import PromptLimits
from tokenlane.service.model import ServedModel
from tokenlane.service.request import Fit, Texts


class EmbeddingRequest(Struct, frozen=True, kw_only=True):
    model: str | None = None
    input: Texts
    fit: Fit = Fit()
    dimensions: int | None = None


class Embeddings(Struct):
    vectors: list[Vector]
    prompt_tokens: int


async def embed(
    model: ServedModel, request: EmbeddingRequest, headers: Mapping[str, str]
) -> Embeddings:
    engine_embed = model.engine_method("embed", "embeddings")
    adapter = model.check_model(request.model)
    rendered = await model.render(request.input, PromptLimits(request.fit, model.facts.context))
    prompts = [each.prompt.ids for each in rendered]
    if not all(prompts):
        raise InvalidInput(
            f"input[{prompts.index([])}] has no tokens, so it has no vector.", param="input"
        )
    async with model.engine_at_work():
        vectors: list[Vector] = await engine_embed(prompts, adapter, headers)
    if request.dimensions:
        vectors = [_shortened(vector, request.dimensions) for vector in vectors]
    return Embeddings(vectors, sum(map(len, prompts)))


def _shortened(vector: Vector, dimensions: int) -> Vector:
    """The first numbers, scaled so that the vector keeps its length. That is usually 1."""
    if dimensions > len(vector):
        raise InvalidInput(
            f"dimensions is {dimensions}, but the model's vectors have {len(vector)}. Lower it.",
            param="dimensions",
        )
    kept = vector[:dimensions]
    scale = math.hypot(*vector) / (math.hypot(*kept) or 1.0)
    return [value * scale for value in kept]
