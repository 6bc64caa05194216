"""What the tests of grammars for tool calls share."""

import functools
import json
import random

import jsonschema
import numpy as np

from tests.internals import core_of
from tests.reply.replies import FORMATS, encode, run, start
from tokenlane import GrammarCompiler
from tokenlane.grammar.calls.call_grammar import CallGrammar

CALLING = [name for name, form in FORMATS.items() if form.calls]


def function(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def with_parameters(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


PLACE = {
    "type": "object",
    "properties": {
        "zone": {"type": "integer", "minimum": -12, "maximum": 140},
        "Name": {"type": "string", "maxLength": 5},
        "near": {"type": "array", "items": {"$ref": "#/$defs/Place"}, "maxItems": 2},
    },
    "required": ["zone"],
    "additionalProperties": False,
}
TOOLS = [
    function("find", ["q"], q={"type": "string"}, n={"type": "integer", "exclusiveMinimum": 0}),
    function(
        "find_all",
        ["mode", "exact"],
        code={"type": "string", "pattern": r"^[A-Z]{2}-\d+$"},
        mode={"enum": ["fast", "fast lane", 3, None]},
        day={"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
        exact={"type": "boolean"},
        tags={"type": "array", "items": {"type": "string"}, "minItems": 1},
        either={"type": ["string", "array"], "items": {"type": "string"}, "minItems": 1},
    ),
    with_parameters(
        "maps.go",
        {
            "properties": {
                "to": {"$ref": "#/$defs/Place"},
                "pair": {"type": "array", "prefixItems": [{"type": "number"}, {"const": "km"}]},
                "costs": {"type": "object", "additionalProperties": {"type": "number"}},
            },
            "required": ["to"],
            "additionalProperties": {"type": "boolean"},
            "$defs": {"Place": PLACE},
        },
    ),
    {"type": "function", "function": {"name": "now"}},
]
# A custom tool's grammar becomes such a pattern, whose line breaks and quotes JSON must escape.
LINES = [function("patch", ["input"], input={"type": "string", "pattern": r'^(?:\+[a"]\n){1,3}x$'})]
VALID = [
    ("find", {"q": "red owl 🦉\n<b>2</b> & more", "n": 12}),
    ("find", {"q": ""}),
    ("find_all", {"code": "AB-12", "mode": "fast lane", "day": "2024-02-29", "exact": True}),
    ("find_all", {"mode": 3, "day": None, "exact": False, "tags": ["a", "é b"]}),
    ("maps.go", {"to": {"zone": -3, "Name": "Oslo", "near": [{"zone": 140}]}, "pair": [1.5, "km"]}),
    ("maps.go", {"to": {"zone": 0}, "costs": {"bus": 2.5}, "walk": True}),
    ("now", {}),
]
INVALID = [
    ("lose", {"q": "owl"}),
    ("find", {"n": 1}),
    ("find", {"q": "owl", "n": 0}),
    ("find_all", {"code": "ab-12", "mode": "fast", "exact": True}),
    ("find_all", {"mode": "slow", "exact": True}),
    ("find_all", {"mode": "fast", "day": "2023-02-30", "exact": True}),
    ("maps.go", {"to": {"zone": 141}}),
    ("maps.go", {"to": {"zone": 1, "Name": "Bergen"}}),
    ("maps.go", {"to": {"zone": 1}, "walk": 7}),
    ("now", {"q": 1}),
]


@functools.cache
def compiler(tok):
    return GrammarCompiler(tok)


def written(tok, form, tools=TOOLS, single=False, lazy=False):
    schemas = {}
    for function in (tool["function"] for tool in tools):
        parameters = function.get("parameters") or {"additionalProperties": False}
        schema = {"type": "object", **parameters}
        schemas[function["name"]] = compiler(tok).compile(json_schema=schema, strict=False).source
    return CallGrammar(core_of(tok), form, schemas, single=single, lazy=lazy)


def matcher_for(tok, form, tools=TOOLS, **options):
    return compiler(tok).compile(lark=written(tok, form, tools, **options).written("lark"))


def allows(matcher, tok, text):
    matcher = matcher.copy()
    return all(map(matcher.accept, encode(tok, text))) and matcher.is_complete


def allowed_ids(matcher, tok):
    mask = np.zeros(tok.vocab_size // 8 + 1, np.uint8)
    matcher.fill_bitmask(mask)
    return np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()


def random_walk(tok, form, next_ids, accept, seed, opening=()):
    """A reply in a vocabulary of bytes. It leans to the format's markers, so that values end."""
    rng = random.Random(seed)
    wishes = [*form.markers, *"\"']}),:1>/", "\n</parameter>", *form.ignore]
    wishes = [encode(tok, wish) for wish in sorted(wishes)]
    ids, wish = [], list(opening)
    for _ in range(4000):
        possible = next_ids()
        if not wish and not tok.end_ids.isdisjoint(possible) and rng.random() < 0.3:
            return ids
        possible = [token_id for token_id in possible if token_id not in tok.end_ids]
        if not possible:
            return ids
        if not (wish and wish[0] in possible):
            fitting = [each for each in wishes if each[0] in possible]
            wish = list(rng.choice(fitting)) if fitting and rng.random() < 0.4 else []
        ids.append(wish.pop(0) if wish else rng.choice(possible))
        assert accept(ids[-1])
    raise AssertionError(f"no end to {tok.decode(ids)!r}")


def valid_calls(tok, form, ids, tools=TOOLS):
    """The content and the calls of a reply, once each call is seen to fit its tool."""
    content, _, calls = run(start(tok, form, tools=tools), [ids])
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
    for name, arguments in calls:
        assert name in schemas, tok.decode(ids)
        try:
            jsonschema.Draft202012Validator(schemas[name]).validate(json.loads(arguments))
        except (ValueError, jsonschema.ValidationError) as error:
            raise AssertionError(f"{tok.decode(ids)!r} gave {arguments}") from error
    return content, calls
