import asyncio
import functools
import json
import random
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import llguidance
import numpy as np
import pytest

from tests.support import load
from tokenlane import GrammarCompiler, InvalidInput, ReplyFormat

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "size": {"enum": [1, "big"]}},
    "required": ["city", "size"],
    "additionalProperties": False,
}


@functools.cache
def compiler(model):
    return GrammarCompiler(load(model))


def allowed(matcher, tok):
    mask = np.full(tok.vocab_size // 32 + 5, -1, np.int32)
    matcher.fill_bitmask(mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def random_reply(matcher, tok, rng):
    text = b""
    while (token_id := rng.choice(allowed(matcher, tok))) not in tok.end_ids:
        assert matcher.accept(token_id)
        text += tok.token_bytes(token_id)
    assert matcher.is_complete
    return text.decode()


def takes(model, text, **grammar):
    matcher = compiler(model).compile(**grammar)
    ids = load(model).encode(text, add_special_tokens=False)
    return all(map(matcher.accept, ids)) and matcher.is_complete


@pytest.mark.parametrize("model", ["smollm2", "phi-3"])
@pytest.mark.parametrize(
    ("grammar", "check"),
    [
        ({"json_schema": SCHEMA}, lambda t: jsonschema.validate(json.loads(t), SCHEMA) is None),
        ({"json_schema": '{"type": "boolean"}'}, lambda t: t in ("true", "false")),
        ({"regex": "yes sir/[0-9]{2}\n🦉"}, re.compile("yes sir/[0-9]{2}\n🦉").fullmatch),
        ({"regex": ""}, lambda t: t == ""),
        (
            {"choice": ['a "b"', "你好🦉", "\\\n\x7f"]},
            lambda t: t in ('a "b"', "你好🦉", "\\\n\x7f"),
        ),
        ({"choice": ["", "a"]}, lambda t: t in ("", "a")),
        ({"lark": 'start: "(" start ")" | "x"'}, re.compile(r"\(*x\)*").fullmatch),
    ],
)
def test_any_walk_through_the_masks_fits_the_grammar(model, grammar, check):
    rng = random.Random(0)
    for _ in range(5):
        assert check(random_reply(compiler(model).compile(**grammar), load(model), rng))


def test_a_json_object_is_any_object_but_holds_no_control_token():
    assert takes("smollm2", '{"a": [1, {"b":null}]}', json_object=True)
    assert not takes("smollm2", "[1]", json_object=True)
    assert not takes("smollm2", '{"a": "<|im_start|>"}', json_object=True)


def test_each_matcher_has_its_own_place_and_a_refusal_does_not_move_it():
    tok = load("smollm2")
    first, second = (compiler("smollm2").compile(regex="[ab]c") for _ in range(2))
    start = allowed(second, tok)
    assert first.accept(tok.encode("a")[0])
    copy = first.copy()
    assert not any(map(first.accept, [tok.encode("a")[0], 2, tok.vocab_size + 3]))
    assert first.accept(tok.encode("c")[0])
    assert (allowed(first, tok), allowed(copy, tok)) == ([2], tok.encode("c"))
    assert allowed(second, tok) == start
    assert first.accept(2)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "reply_format", "in_reasoning", "text", "fits"),
    [
        ("qwen3", "hermes", False, "<think>\nno {idea\n</think>\n\nyes", True),
        ("qwen3", "hermes", False, "yes", True),
        ("qwen3", "hermes", False, "<think>yes</think>maybe", False),
        ("qwen3", "hermes", True, "free text</think>yes", True),
        ("qwen3", "hermes", True, "yes", False),
        ("qwen3", None, False, "<think></think>yes", False),
        ("smollm2", "hermes", True, "a </ b </think>\n\nyes", True),
        ("smollm2", "hermes", True, "a </think> b </think>yes", False),
        ("smollm2", "hermes", False, "<think>a</think>yes", False),
        (
            "gpt-oss",
            "gpt_oss",
            False,
            "<|channel|>analysis<|message|>Hm.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>yes",
            True,
        ),
        ("gpt-oss", "gpt_oss", False, "<|channel|>final<|message|>yes", True),
        ("gpt-oss", "gpt_oss", False, "<|channel|>final<|message|>no", False),
    ],
)
def test_the_grammar_applies_once_reasoning_has_ended(
    model, reply_format, in_reasoning, text, fits
):
    options = {"reply_format": reply_format, "in_reasoning": in_reasoning}
    assert takes(model, text, choice=["yes"], **options) == fits


def test_a_large_grammar_that_is_not_too_complex_compiles():
    assert takes("smollm2", "word 4999", choice=[f"word {n}" for n in range(5000)])


REFERENCES = {
    "$ref": "#/$defs/0",
    "$defs": {"7000": {}} | {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)},
}


def chain(link):
    return "".join(link.format(n, n + 1) for n in range(9000))


def nested(keyword, depth):
    return functools.reduce(lambda s, i: {keyword: [s, {"required": [f"a{i}"]}]}, range(depth), {})


@pytest.mark.extended
@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "json_object": True}, "exactly one"),
        ({"regex": "("}, "regex cannot be used"),
        ({"regex": 5}, "must be a string"),
        ({"regex": "\ud83e"}, "surrogate"),
        ({"regex": "a" * 300_000}, "over 262144"),
        ({"lark": "start: missing"}, "lark cannot be used"),
        ({"choice": []}, "at least one"),
        ({"choice": "ab"}, "must be a list"),
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": [1]}, "must be an object"),
        ({"json_schema": {"const": float("nan")}}, "cannot be used"),
        ({"json_schema": {"type": "nothing"}}, "cannot be used"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "cannot be used"),
        ({"json_schema": nested("oneOf", 30)}, "cannot be used"),
        ({"json_schema": nested("anyOf", 5000)}, "nested over"),
        ({"json_schema": {"properties": {f"p{i}": {} for i in range(5000)}}}, "limit is 1000"),
        ({"json_schema": {"required": [f"p{i}" for i in range(5000)]}}, "limit is 1000"),
        ({"lark": "start: r0\n" + chain("r{}: r{}\n") + "r9000: /a/"}, "too complex"),
        ({"json_schema": REFERENCES}, "too complex"),
        ({"regex": "a?b?" * 50_000}, "too complex"),
        ({"lark": "start: missing" + " " * 5000}, "lark cannot be used"),
        ({"regex": "a", "in_reasoning": True, "reply_format": ReplyFormat("x")}, "reply_format"),
    ],
)
def test_a_bad_or_huge_grammar_is_refused(grammar, message):
    with pytest.raises(InvalidInput, match=message):
        compiler("smollm2").compile(**grammar)


@pytest.mark.parametrize("mask", [bytes(8192), bytearray(8), [0] * 8192, np.zeros(8192)[::2]])
def test_a_mask_that_cannot_be_filled_is_refused(mask):
    with pytest.raises(InvalidInput, match="writable"):
        compiler("smollm2").compile(regex="a").fill_bitmask(mask)


def test_without_a_tokenizer_or_an_end_token_it_says_what_it_needs():
    with pytest.raises(InvalidInput, match="Structured output needs a tokenizer"):
        GrammarCompiler(None).compile(json_object=True)
    with pytest.raises(InvalidInput, match="no end token"):
        GrammarCompiler(load("bert")).compile(json_object=True)


def test_creating_a_compiler_loads_nothing():
    program = """
import sys, threading
from tokenlane import Tokenizer
from tokenlane import GrammarCompiler
GrammarCompiler(Tokenizer.load("/no/such/model", lazy=True))
assert threading.active_count() == 1
assert not {"llguidance", "tokenlane.reply.parser"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def record_builders(monkeypatch, name):
    """A list that gets the current thread whenever one of llguidance's classes is built."""
    build = getattr(llguidance, name)
    threads = []

    def recording(*arguments, **options):
        threads.append(threading.current_thread())
        return build(*arguments, **options)

    monkeypatch.setattr(llguidance, name, recording)
    return threads


def test_the_vocabulary_is_built_once_and_off_the_event_loop(monkeypatch):
    builders = record_builders(monkeypatch, "LLTokenizer")
    fresh = GrammarCompiler(load("smollm2"))

    async def compile_all():
        return await asyncio.gather(*(fresh.compile_async(regex=f"a{i}") for i in range(8)))

    assert [matcher.source for matcher in asyncio.run(compile_all())] == [f"a{i}" for i in range(8)]
    assert len(builders) == 1
    assert builders[0] is not threading.main_thread()


def test_threads_share_a_bounded_cache(monkeypatch):
    tok, shared = load("smollm2"), compiler("smollm2")

    def reply(number):
        return random_reply(shared.compile(choice=[f"n{number % 70}"]), tok, random.Random(0))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(reply, range(140))) == [f"n{n % 70}" for n in range(140)]
    for number in range(70):
        reply(number)
    builders = record_builders(monkeypatch, "LLMatcher")
    # Each reply has a state of its own. A grammar that is not cached is also tried once.
    assert (reply(69), reply(10), len(builders)) == ("n69", "n10", 2)
    assert (reply(0), len(builders)) == ("n0", 4)
