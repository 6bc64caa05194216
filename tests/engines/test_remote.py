"""The two engines behind a URL, against what the real servers once answered."""

import asyncio
import json
import math

import pytest

from tests.chat.helpers import renderer
from tests.chat.test_images import asks, picture
from tests.engines.replay import ReplayEngine
from tests.engines.serving import free_port
from tests.internals import Sink, engine_named
from tests.support import data, load
from tokenlane import (
    BadWords,
    EngineError,
    InvalidInput,
    Prompt,
    Sampling,
    TokenlaneError,
    bad_word_ids,
)

PROMPT = Prompt.from_ids([1])


def generate(kind, replay, prompt=PROMPT, tokenizer=True, **sampling):
    async def run():
        engine = engine_named(kind, replay.url)
        await engine.start(replay.tokenizer if tokenizer else None)
        try:
            engine.check_request(prompt, Sampling(**sampling))
            steps = []
            await engine.push_steps(prompt, Sampling(**sampling), Sink(steps.append))
            return steps
        finally:
            await engine.close()

    return asyncio.run(run())


def ids_of(steps):
    return [token_id for step in steps for token_id in step.ids]


def play(replay, name, piece=10**9):
    capture = json.loads(data("wire", f"{name}.json").read_text())
    response = capture["response"]
    raw = (response if isinstance(response, str) else json.dumps(response)).encode()
    pieces = [raw[at : at + piece] for at in range(0, len(raw), piece)]
    replay.script = lambda body: [capture["status"], *pieces]
    return capture


@pytest.mark.parametrize("piece", [7, 10**9])
def test_vllms_captured_stream_gives_its_ids(replay, piece):
    asked = play(replay, "vllm-serve/completions_ids_stream", piece)["request"]
    prompt = Prompt.from_ids(asked["prompt"])
    steps = generate("vllm", replay, prompt, max_tokens=4, temperature=0)
    assert (ids_of(steps), steps[-1].finish_reason) == ([504, 3575, 282, 4649], "length")
    assert {**replay.bodies[0], "model": asked["model"]}.items() >= asked.items()


@pytest.mark.parametrize(
    ("kind", "name", "error", "cause"),
    [
        ("vllm", "vllm-serve/err_completions_oov", InvalidInput, "out of vocabulary"),
        ("llama.cpp", "llama.cpp/err_completion_oov", InvalidInput, "invalid tokens"),
        ("llama.cpp", "llama.cpp/completion_prompt_midchar_stream", EngineError, "to parse"),
    ],
)
def test_a_captured_error_keeps_its_cause(replay, kind, name, error, cause):
    play(replay, name)
    with pytest.raises(error, match=cause):
        generate(kind, replay)


@pytest.mark.parametrize("name", ["cjk", "cjk_cut", "cjk_free", "ids"])
def test_the_ids_that_llama_cpps_stream_omits_are_restored(replay, name):
    whole = play(replay, f"llama.cpp/completion_{name}")["response"]
    assert ids_of(generate("llama.cpp", replay, tokenizer=False)) == whole["tokens"]
    play(replay, f"llama.cpp/completion_{name}_stream")
    steps = generate("llama.cpp", replay)
    assert ids_of(steps) == whole["tokens"]
    assert steps[-1].finish_reason == {"eos": "stop", "limit": "length"}[whole["stop_type"]]


def test_an_id_that_llama_cpp_did_not_score_has_no_logprob(replay):
    play(replay, "llama.cpp/completion_cjk_stream_n_probs")
    [(omitted, unknown)], (own, best) = generate("llama.cpp", replay, logprobs=1)[0].logprobs
    assert (omitted, math.isnan(unknown)) == (18645, True)
    assert own == best == (250, pytest.approx(-0.0281319))


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"min_tokens": 1}, "min_tokens"),
        ({"allowed_token_ids": [1]}, "allowed_token_ids"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"frequency_penalty": 0.5, "repetition_penalty": 1.1}, "frequency_penalty"),
        ({"grammar": {"regex": "a"}}, "regex"),
        ({"grammar": {"json_object": True}, "bad_words": ["lantern fish"]}, "bad_words"),
    ],
)
def test_llama_cpp_refuses_what_it_would_ignore(replay, grammars, options, param):
    makers = {
        "grammar": lambda given: grammars.compile(**given),
        "bad_words": lambda given: BadWords(replay.tokenizer, given),
    }
    sampling = {key: makers[key](v) if key in makers else v for key, v in options.items()}
    with pytest.raises(InvalidInput, match="cannot honour") as raised:
        generate("llama.cpp", replay, **sampling)
    assert (raised.value.param, replay.bodies) == (param, [])


def test_llama_cpp_refuses_images(replay):
    with pytest.raises(InvalidInput, match="images"):
        generate("llama.cpp", replay, renderer("smolvlm").render([asks(picture())]))


@pytest.mark.parametrize("kind", ["vllm", "llama.cpp"])
@pytest.mark.parametrize(("ours", "theirs"), [("smollm2", "gpt2"), ("gpt2", "smollm2")])
def test_another_vocabulary_fails_start_up(kind, ours, theirs):
    with ReplayEngine(load(theirs)) as replay, pytest.raises(EngineError, match="vocabulary"):
        asyncio.run(engine_named(kind, replay.url).start(load(ours)))


def test_an_engine_that_is_not_there_fails_start_up():
    with pytest.raises(EngineError, match="Check that it is running"):
        asyncio.run(engine_named("vllm", f"http://127.0.0.1:{free_port()}").start(None))


@pytest.mark.parametrize(
    ("kind", "url", "message"),
    [
        ("vllm", None, "needs --engine-url"),
        ("vllm", "127.0.0.1:1", "must look like"),
        ("vllm", "http://127.0.0.1:1/v1?key=1", "no query"),
        ("local", "http://127.0.0.1:1", "takes no"),
        ("other", None, "no engine"),
        ("no_such_module:Engine", None, "Cannot make"),
        ("builtins:object", None, "needs the methods start"),
    ],
)
def test_bad_engine_flags_say_how_to_fix_them(kind, url, message):
    with pytest.raises((InvalidInput, EngineError), match=message):
        engine_named(kind, url)


def test_vllm_is_sent_as_many_bad_words_and_biases_as_it_takes(replay):
    tok = replay.tokenizer
    spelled = [tok.decode([i]).strip() for i in range(3000, 9000)]
    words = BadWords(
        tok, [f"{'qz' * 20}{n}" for n in range(64)] + [*filter(str.isalpha, spelled)][:960]
    )
    singles = words.banned_after([])
    assert len(singles) > 1024

    replay.says("The")
    generate("vllm", replay, bad_words=words)
    assert len(replay.bodies[0]["logit_bias"]) == 1024
    assert 900 < sum(map(len, bad_word_ids(tok, replay.bodies[0]["bad_words"]))) <= 1024


def test_a_refusal_inside_the_stream_is_the_callers_fault(replay):
    replay.script = lambda body: [b'data: {"error": {"message": "Too many", "code": 400}}\n\n']
    with pytest.raises(InvalidInput, match="Too many"):
        generate("vllm", replay)


@pytest.mark.parametrize("kind", ["vllm", "sglang", "llama.cpp"])
@pytest.mark.parametrize("status", [413, 422])
def test_what_an_engine_will_never_take_is_not_worth_a_retry(replay, kind, status):
    replay.script = lambda body: [status, b"Too much"]
    with pytest.raises(InvalidInput, match="Too much"):
        generate(kind, replay)


def test_an_engine_that_returns_busy_has_its_vocabulary_checked_later(replay, monkeypatch):
    async def run():
        engine = engine_named("vllm", replay.url)

        async def fails(cause):
            with pytest.raises(TokenlaneError, match=cause):
                await engine.push_steps(PROMPT, Sampling(), Sink(print))

        await engine.start(replay.tokenizer)
        replay.script = lambda body: [None]
        await fails("connection")
        with monkeypatch.context() as patch:
            patch.setattr(replay, "_parts", lambda path, body: [503, b"Loading"])
            await fails("Loading")
        replay.tokenizer = load("gpt2")
        await fails("another vocabulary")

    asyncio.run(run())
