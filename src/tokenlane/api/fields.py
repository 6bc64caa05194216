"""The types of fields that several protocols have. Unknown fields are ignored, as in vLLM."""

from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Raw, Struct

from tokenlane.errors import InvalidInput
from tokenlane.generation.request import GrammarKind

Object = dict[str, Any]
Count = Annotated[int, Meta(ge=0, le=2**31)]
Positive = Annotated[int, Meta(ge=1, le=2**31)]
TokenId = Annotated[int, Meta(ge=0)]
IdsOrLists = list[TokenId | list[TokenId]]
Temperature = Annotated[float, Meta(ge=0)]
TopP = Annotated[float, Meta(gt=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]

# These stay JSON. What a client has sent before is then found by its bytes, and not decoded.
RawObject = Annotated[Raw, Meta(extra_json_schema={"type": "object"})]
RawList = Annotated[Raw, Meta(extra_json_schema={"type": "array"})]
if TYPE_CHECKING:
    RawListOrNull = Raw | None
else:
    # msgspec allows `Raw` in no union. The field is None only if it is left out.
    RawListOrNull = Annotated[Raw, Meta(extra_json_schema={"type": ["array", "null"]})]

# The keys of vLLM's `structured_outputs` that hold a grammar. Its other keys are options.
GRAMMAR_KINDS: dict[str, GrammarKind] = {
    "json": "json_schema",
    "json_object": "json_object",
    "regex": "regex",
    "choice": "choice",
    "grammar": "lark",
    "structural_tag": "structural_tag",
}


class Body(Struct, kw_only=True):
    model: str | None = None


def id_lists(given: list[Any], param: str) -> list[Any]:
    """A list of bare ids is one input. Any other list has an input in each item."""
    kinds = set(map(type, given))
    if kinds <= {int}:
        return [given]
    if int in kinds:
        raise InvalidInput(
            f"{param} mixes single ids with other items. Put each input's ids in a list.",
            param=param,
        )
    return given
