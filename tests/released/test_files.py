"""Pickles and bulk output of release 37c3bcb mean what they meant."""

import dataclasses
import json
import pickle
import subprocess
import sys

import pytest

from tests.released import samples
from tests.released.samples import CHAT, HERE, MODEL
from tests.reply.replies import run
from tokenlane import Renderer, ReplyStream, Tokenizer


@pytest.fixture(autouse=True)
def _at_the_root(monkeypatch):
    monkeypatch.chdir(HERE.parent.parent)


def stored(name):
    return pickle.loads((HERE / "pickles" / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", ["ids", "reply_format", "step", "prompt_from_ids"])
def test_a_value_equals_one_made_today(name):
    old, new = stored(name), samples.values()[name]
    assert isinstance(new, type(old))
    assert (old, repr(old)) == (new, repr(new))
    assert pickle.loads(pickle.dumps(old)) == new


@pytest.mark.parametrize("name", ["tokenizer", "lazy_tokenizer"])
def test_a_tokenizer_encodes_and_renders(name):
    tokenizer = stored(name)
    assert tokenizer.encode("<s>é") == [256, 195, 169]
    assert tokenizer.decode([256, 195, 169], skip_special_tokens=True) == "é"
    assert tokenizer.end_ids == {257}
    assert Renderer(tokenizer).render(CHAT).text == "<s>user\nHi 🦉</s><s>assistant\n"


def test_a_renderer_keeps_its_template_and_format():
    renderer = stored("renderer")
    prompt = renderer.render(CHAT)
    assert (prompt.text, prompt.reply_format) == ("Hi 🦉!", stored("reply_format"))


@pytest.mark.parametrize("name", ["prompt", "prompt_with_image", "prompt_shortened"])
def test_a_prompt_is_whole_and_can_be_extended(name):
    old, new = stored(name), samples.values()[name]
    for field in ("ids", "text", "media", "tools", "dropped"):
        assert getattr(old, field) == getattr(new, field)
    assert old.reply_format.name == "hermes"
    renderer, sampled = Renderer(Tokenizer.load(MODEL), chat_template="hermes"), [*b"Ok", 257]
    longer = renderer.extend(old, sampled, CHAT)
    assert longer.ids == renderer.extend(new, sampled, CHAT).ids
    assert longer.ids[len(old.ids) :] == [*sampled, *renderer.render(CHAT).ids]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("prompt", '<think>Hm</think><tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>'),
        ("prompt_from_ids", '<plan>Hm</plan><use tool="f"><set n>1</set></use>'),
    ],
)
def test_a_reply_starts_from_a_prompt(name, text):
    tokenizer = Tokenizer.load(MODEL)
    stream = ReplyStream(tokenizer, stored(name))
    assert run(stream, tokenizer.encode(text)) == ("", "Hm", [("f", '{"n": 1}')])


def test_sampling_and_its_bad_words():
    old, new = stored("sampling"), samples.values()["sampling"]
    assert dataclasses.replace(old, bad_words=new.bad_words) == new
    for bad_words in (old.bad_words, stored("bad_words")):
        assert (bad_words.words, bad_words.sequences) == (("owl", "é"), new.bad_words.sequences)
        assert bad_words.banned_after([*b"xow"]) == [*b"l"]


def test_a_model_report():
    old, new = stored("model_report"), samples.values()["model_report"]
    assert type(old) is type(new)
    assert old.to_dict().keys() == new.to_dict().keys()
    assert (old.context_length, old.end_ids, old.modalities) == (4096, {257}, {"text", "image"})


def test_errors():
    def facts(errors):
        return [(type(error), str(error), getattr(error, "param", None)) for error in errors]

    assert facts(stored("errors")) == facts(samples.values()["errors"])


def test_bulk_output_is_written_as_it_was():
    command = ["encode", MODEL, "--input", HERE / "bulk_input.jsonl"]
    output = subprocess.check_output([sys.executable, "-m", "tokenlane", *command])
    assert output == (HERE / "bulk_output.jsonl").read_bytes()
    assert json.loads(output.splitlines()[0])["tokens"] == [*"An owl 🦉".encode()]
