"""The types of fields that several protocols have."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, cast

from msgspec import Meta, Raw

from tokenlane.api.reading import Fields, refusing
from tokenlane.errors import InvalidInput

Object = dict[str, Any]
Count = Annotated[int, Meta(ge=0, le=2**31)]
# A count, or -1 for as many as there is room for.
CountOrAll = Annotated[int, Meta(ge=-1, le=2**31)]
Positive = Annotated[int, Meta(ge=1, le=2**31)]
TokenId = Annotated[int, Meta(ge=0)]
IdsOrLists = list[TokenId | list[TokenId]]
Alternatives = Annotated[int, Meta(ge=0, le=20)]

# These stay JSON. What a client has sent before is then found by its bytes, and not decoded.
RawObject = Annotated[Raw, Meta(extra_json_schema={"type": "object"})]
RawList = Annotated[Raw, Meta(extra_json_schema={"type": "array"})]
if TYPE_CHECKING:
    RawListOrNull = Raw | None
else:
    # msgspec allows `Raw` in no union. The field is None only if it is left out.
    RawListOrNull = Annotated[Raw, Meta(extra_json_schema={"type": ["array", "null"]})]

# vLLM's and SGLang's ways to change how images become ids.
IMAGE_OPTIONS = refusing(
    "doc_split_options",
    "images_config",
    "max_dynamic_patch",
    "max_long_side_pixel",
    "media_io_kwargs",
    "min_dynamic_patch",
    "mm_processor_kwargs",
    advice="Resize the image instead.",
)


class Body(Fields, kw_only=True, dict=True):
    model: str | None = None

    # This is no field. It holds those that generation refuses, and that render may pass on.
    for_other_servers = cast(Mapping[str, Any], {})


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
