"""Schemas as pydantic and zod generate them."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from tests.grammar.test_grammars import compiler, random_reply, takes
from tests.support import load
from tokenlane import InvalidInput

UUID = "123e4567-e89b-42d3-a456-426614174000"
ZOD = pathlib.Path(__file__).parent.joinpath("zod", "schemas.jsonl").read_text().splitlines()


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = []


PYDANTIC = {
    "path": (pathlib.Path, "a/b"),
    "uuid": (uuid.UUID, UUID),
    "uuid4": (pydantic.UUID4, UUID),
    "bytes": (bytes, "a"),
    "secret": (pydantic.SecretStr, "a"),
    "url": (pydantic.HttpUrl, "https://example.com/a"),
    "address": (pydantic.IPvAnyAddress, "192.0.2.1"),
    "network": (ipaddress.IPv4Network, "192.0.2.0/24"),
    "regex": (re.Pattern, "a+"),
    "json": (pydantic.Json[list[int]], "[1]"),
    "datetime": (datetime.datetime, "2024-01-02T03:04:05Z"),
    "timedelta": (datetime.timedelta, "P1D"),
    "decimal": (decimal.Decimal, "1.25"),
    "bounded": (Annotated[float, Field(gt=0, le=1)], 0.5),
    "optional": (Colour | None, "red"),
    "tuple": (tuple[int, str], [1, "a"]),
    "dict": (dict[str, Any], {"a": [1]}),
    "patternKeys": (dict[Annotated[str, Field(pattern="^x")], int], {"xa": 1}),
    "tagged": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "friends": []}),
    "set": (set[str], ["a", "b"]),
    "enumKeys": (dict[Colour, int], {"blue": 1}),
    "uuidKeys": (dict[uuid.UUID, int], {UUID: 1}),
}
# The keyword of each schema that cannot be enforced.
LACKING = {
    "uniqueItems": ["set"],
    "propertyNames": ["enumKeys", "uuidKeys", "enumRecord", "partialRecord", "uuidRecord"],
    "pattern": ["duration", "hostname", "emoji", "lookahead"],
    "oneOf": ["xor"],
}


def generated():
    for name, (annotation, value) in PYDANTIC.items():
        adapter = TypeAdapter(annotation)
        adapter.validate_json(json.dumps(value))
        yield pytest.param(name, adapter.json_schema(), value, id=f"pydantic-{name}")
    for case in map(json.loads, ZOD):
        name = case["name"].removesuffix("-draft-7")
        yield pytest.param(name, case["schema"], case["value"], id=f"zod-{case['name']}")


def fits(value, schema, **options):
    return takes("smollm2", json.dumps(value, ensure_ascii=False), json_schema=schema, **options)


@pytest.mark.parametrize(("name", "schema", "value"), list(generated()))
def test_a_generated_schema_compiles_or_else_is_relaxed(name, schema, value):
    assert fits(value, schema, strict=False)
    assert fits(True, schema, strict=False) == (schema.get("type") is None and name == "json")
    keyword = next((keyword for keyword in LACKING if name in LACKING[keyword]), None)
    if keyword:
        with pytest.raises(InvalidInput, match=f"at #: {keyword} cannot be enforced"):
            fits(value, schema)
    elif name != "decimal":  # Its pattern has a lookahead in some versions of pydantic.
        assert fits(value, schema)


def test_a_relaxed_schema_keeps_all_its_other_constraints():
    class Order(BaseModel, extra="forbid"):
        colours: Annotated[set[Colour], Field(max_length=2)]
        counts: dict[Colour, bool]
        code: Annotated[str, Field(pattern="^[a-c]{2}$")]

    schema, rng = Order.model_json_schema(), random.Random(0)
    for _ in range(10):
        matcher = compiler("smollm2").compile(json_schema=schema, strict=False)
        reply = random_reply(matcher, load("smollm2"), rng)
        Order.model_validate_json(reply)
        jsonschema.validate(json.loads(reply), matcher.source)
    assert schema == Order.model_json_schema()
    assert "uniqueItems" not in json.dumps(matcher.source)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": r"(a)\1"}, "aa", 1),
        ({"type": "array", "contains": {"$ref": "#"}}, [1], 1),
        ({"type": "integer", "if": {"const": 1}, "then": {"minimum": 0}}, 1, "a"),
        ({"type": "object", "properties": {"a": {}, "b": {}}, "minProperties": 1}, {"b": 1}, 1),
        ({"anyOf": [{"minimum": 2}], "oneOf": [{"type": "integer"}, {"type": "number"}]}, 2, 1),
        (
            {
                "type": "object",
                "patternProperties": {"a": {}, "b": {}},
                "additionalProperties": False,
            },
            {"ab": 1},
            1,
        ),
    ],
)
def test_other_keywords_that_cannot_be_enforced_are_relaxed(schema, good, bad):
    assert fits(good, schema, strict=False)
    assert not fits(bad, schema, strict=False)
    with pytest.raises(InvalidInput, match="at #: "):
        fits(good, schema)


def test_a_property_or_a_value_is_not_taken_for_a_keyword():
    value = {"format": "path", "uniqueItems": True}
    properties = {"format": {"const": value}, "uniqueItems": {"uniqueItems": True}}
    schema = {"properties": properties, "required": ["format"]}
    assert fits({"format": value, "uniqueItems": []}, schema, strict=False)
    assert not fits({"format": {}}, schema, strict=False)


def test_what_may_never_be_there_stays_forbidden():
    never = {"not": {}}
    schema = {"properties": {"a": never, "b": {"anyOf": [never, {"type": "null"}]}}}
    assert [fits(value, schema) for value in ({"b": None}, {"b": 1}, {"a": 1})] == [1, 0, 0]


def test_a_refusal_names_the_one_union_that_overlaps():
    apart = {"oneOf": [{"type": "string"}, {"type": "null"}]}
    overlapping = {"oneOf": [{"type": "integer"}, {"type": "number"}]}
    for at in range(5):
        properties = {f"p/{n}": overlapping if n == at else apart for n in range(5)}
        with pytest.raises(InvalidInput, match=f"at #/properties/p~1{at}: oneOf") as caught:
            fits({}, {"properties": properties})
        assert "coerce" not in str(caught.value)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "part", [{"type": "str"}, {"pattern": "(a"}, {"$ref": "#/$defs/gone"}, {"maxLength": "3"}]
)
def test_a_malformed_part_is_named_and_never_relaxed(part, strict):
    place = re.escape(f"at #/properties/a/items: {next(iter(part))} is malformed")
    with pytest.raises(InvalidInput, match=place):
        fits({}, {"properties": {"a": {"items": part}}}, strict=strict)
