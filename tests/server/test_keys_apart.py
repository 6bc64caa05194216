"""What one key has sent does not show in what another can see."""

import asyncio
import hashlib
import json
from itertools import count

import pytest

from tests.engines.serving import QUESTION, replayed
from tests.support import folder, load
from tokenlane import Renderer, TokenizerPool
from tokenlane.api.route import Call
from tokenlane.api.translation import Translation, Translator
from tokenlane.generation.model import ServedModel
from tokenlane.generation.request import GenerationRequest, Grammar, Texts
from tokenlane.generation.settings import Settings
from tokenlane.grammar.compiler import GrammarCompiler

KEYS = ("--api-key", "sesame", "--api-key", "barley")
NUMBERS = count()


@pytest.fixture(scope="module")
def front():
    with replayed("smollm2", *KEYS) as front:
        front.engine.says("Hi")
        yield front


def post(front, key, path, **body):
    answer = front.server.post(path, json=body, headers={"x-api-key": key})
    assert answer.status_code == 200, answer.text
    return answer.json()


def new_model():
    renderer = Renderer(load("smollm2"))
    settings = Settings(model_names=(str(folder("smollm2")),))
    return ServedModel(renderer, TokenizerPool(renderer, size=0), settings)


@pytest.mark.parametrize(
    "path",
    [
        *("/v1/chat/completions", "/v1/chat/completions/render", "/tokenize", "/tokens"),
        *("/v1/messages", "/v1/messages/count_tokens", "/v1/responses", "/apply-template"),
        *("/v1/responses/input_tokens", "/page/request"),
    ],
)
def test_a_right_guess_of_another_keys_prompt_is_no_hit(front, path):
    messages = [{"role": "user", "content": f"The secret is {next(NUMBERS)}. " * 40}]
    body = {"messages": messages, "max_tokens": 9}
    if "responses" in path:
        body = {"input": messages}
    elif "page" in path:
        body = {"body": json.dumps(body)}

    def misses(key):
        before = front.server.metric("tokenlane_segment_cache_misses_total")
        post(front, key, path, **body)
        return front.server.metric("tokenlane_segment_cache_misses_total") - before

    assert [misses(key) > 0 for key in ("sesame", "sesame", "barley")] == [True, False, True]


def test_the_engine_and_render_get_one_salt_for_each_key_and_own_salt(front):
    def salt(key, own=None):
        rendered = post(
            front, key, "/v1/chat/completions/render", messages=QUESTION, cache_salt=own
        )
        post(front, key, "/v1/chat/completions", messages=QUESTION, cache_salt=own)
        post(front, key, "/v1/completions", prompt="a", cache_salt=own)
        assert {body["cache_salt"] for body in front.engine.bodies[-2:]} == {rendered["cache_salt"]}
        return rendered["cache_salt"]

    first = salt("sesame")
    others = [salt("barley"), salt("barley", first), salt("sesame", "a"), salt("barley", "a")]
    assert len({first, *others}) == 5
    assert "sesame" not in "".join(front.engine.heads) + json.dumps(front.engine.bodies)
    assert first != hashlib.sha256(b"sesame").hexdigest()
    # This is another process than the server's, with other keys beside that one.
    assert new_model().for_keys(["rye", "sesame"])["sesame"].salt_for(None) == first


def test_embeddings_get_the_keys_salt(front, monkeypatch):
    answer = b'{"data": [{"index": 0, "embedding": [1.0]}]}'
    monkeypatch.setattr(front.engine, "script", lambda body: [answer])
    post(front, "sesame", "/v1/embeddings", input="a")
    [rendered] = post(front, "sesame", "/v1/completions/render", prompt="a")
    assert front.engine.bodies[-1]["cache_salt"] == rendered["cache_salt"]


def test_each_key_has_the_engines_context(front):
    front.engine.context = 100
    for key in ("sesame", "barley"):
        models = front.server.get("/v1/models", headers={"x-api-key": key}).json()
        assert models["data"][0]["max_model_len"] == 100
    front.engine.context = 8192
    front.server.get("/ready")
    assert post(front, "sesame", "/tokenize", prompt="a")["max_model_len"] == 8192


@pytest.mark.extended
@pytest.mark.parametrize(("keys", "shown"), [(KEYS, None), (KEYS[:2], {"cached_tokens": 1})])
def test_an_engine_that_takes_no_salt_serves_keys_and_keeps_its_hits_to_itself(keys, shown):
    last = {"tokens": [504], "tokens_predicted": 1, "stop": True, "stop_type": "limit"}
    last |= {"content": "The", "timings": {"cache_n": 1}}
    with replayed("smollm2", *keys, kind="llama.cpp") as front:
        front.engine.script = lambda body: [b"data: %b\n\n" % json.dumps(last).encode()]
        usage = post(front, "sesame", "/v1/completions", prompt="a b", max_tokens=1)["usage"]
    assert usage.get("prompt_tokens_details") == shown


def test_each_key_translates_a_history_for_itself():
    translated = []

    def translate(item):
        translated.append(item)
        return Translation()

    views = new_model().for_keys(["a", "b"])
    for key in "aab":
        Translator(Call(views[key], []), None).one(translate, b"{}", "messages")
    assert len(translated) == 2


def test_each_key_compiles_a_grammar_for_itself_over_one_vocabulary(monkeypatch):
    compilers, start = [], GrammarCompiler._start
    monkeypatch.setattr(
        GrammarCompiler, "_start", lambda self, *args: compilers.append(self) or start(self, *args)
    )
    grammars = (Grammar("regex", "a+", "regex"),)
    request = GenerationRequest(input=Texts(prompts=["a"], size=1), grammars=grammars)

    async def plan_each():
        async with new_model() as model:
            views = model.for_keys(["a", "b"])
            for key in "aab":
                await views[key].plan(request)

    asyncio.run(plan_each())
    first, second = compilers
    assert first._vocabulary is second._vocabulary
