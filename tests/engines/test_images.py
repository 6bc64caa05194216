"""Images through remote engines, which put each image's ids in by themselves."""

import json

import pytest

from tests.chat.helpers import renderer
from tests.chat.test_image_families import FAMILIES, family_folder
from tests.chat.test_images import asks, picture, url
from tests.engines.replay import ReplayEngine
from tests.engines.test_remote import generate, ids_of
from tests.engines.test_sglang import sglang_events
from tests.support import load
from tokenlane import EngineError, InvalidInput, Renderer, Tokenizer

IMAGES = [picture(), picture((60, 30))]


@pytest.fixture(scope="module")
def prompt():
    return renderer("smolvlm").render([asks("Is <image> a tag?\n", IMAGES[0], "\nOr", IMAGES[1])])


@pytest.fixture
def engine():
    with ReplayEngine(load("smolvlm")) as engine:
        yield engine


def vllm_event(prompt_ids):
    choice = {"index": 0, "token_ids": [7], "finish_reason": "length"}
    return (
        b"data: %b\n\n" % json.dumps({"prompt_token_ids": prompt_ids, "choices": [choice]}).encode()
    )


def check_markers(ids):
    tokenizer = load("smolvlm")
    assert ids.count(tokenizer.token_id("<image>")) == 2
    assert "Is <image> a tag?\n<image>\nOr<image>" in tokenizer.decode(ids)


def test_vllm_gets_each_image_and_one_marker_for_it(engine, prompt):
    engine.script = lambda body: [vllm_event(prompt.ids)]
    assert ids_of(generate("vllm", engine, prompt)) == [7]
    [body] = engine.bodies
    check_markers(body["token_ids"])
    assert [part["url"] for part in body["content_parts"]] == list(map(url, IMAGES))


def test_sglang_gets_each_image_and_one_marker_for_it(engine, prompt):
    engine.script = lambda body: sglang_events([[7]], prompt_tokens=len(prompt.ids))
    assert ids_of(generate("sglang", engine, prompt)) == [7]
    [body] = engine.bodies
    check_markers(body["input_ids"])
    assert body["image_data"] == list(map(url, IMAGES))


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_an_engine_that_expands_images_otherwise_fails(engine, prompt, kind):
    answers = {
        "vllm": [vllm_event(prompt.ids[1:])],
        "sglang": sglang_events([[7]], prompt_tokens=len(prompt.ids) - 1),
    }
    engine.script = lambda body: answers[kind]
    with pytest.raises(EngineError, match="other tokens"):
        generate(kind, engine, prompt)


def test_a_vllm_without_the_route_is_told_its_flag(engine, prompt):
    engine.script = lambda body: [403, b"{}"]
    with pytest.raises(InvalidInput, match="--enable-scale-out"):
        generate("vllm", engine, prompt)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_slots_turn_back_into_its_markers(tmp_path, family):
    tokenizer = Tokenizer.load(family_folder(tmp_path, family))
    *_, marker, _ = FAMILIES[family]
    prompt = Renderer(tokenizer).render([asks("a", picture((640, 480)), picture((640, 480)), "b")])
    with ReplayEngine(tokenizer) as engine:
        engine.script = lambda body: [vllm_event(prompt.ids)]
        generate("vllm", engine, prompt)
    assert tokenizer.decode(engine.bodies[0]["token_ids"]) == f"a{marker * 2}b"
