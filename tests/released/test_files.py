"""Pickles and bulk output of each release mean what they meant."""

import dataclasses
import io
import json
import pickle
import subprocess
import sys

import pytest

from tests.released import samples
from tests.released.samples import CHAT, HERE, MODEL, RELEASES
from tests.reply.replies import run
from tests.support import needs_transformers
from tokenlane import InvalidInput, LoadError, Renderer, ReplyStream, Step, Tokenizer


@pytest.fixture(autouse=True)
def _at_the_root(monkeypatch):
    monkeypatch.chdir(HERE.parent.parent)


@pytest.fixture(params=[*RELEASES, "today"])
def stored(request):
    def load(name):
        if request.param == "today":
            return pickle.loads(pickle.dumps(samples.values()[name]))
        path = HERE / request.param / "pickles" / f"{name}.pickle"
        if request.param == RELEASES[0] and name in ("prompt_extended", "example", "refusals"):
            pytest.skip("that release has no such file")
        return pickle.loads(path.read_bytes())

    return load


@pytest.mark.parametrize("name", ["ids", "reply_format", "step", "prompt_from_ids", "example"])
def test_a_value_equals_one_made_today(stored, name):
    old, new = stored(name), samples.values()[name]
    assert isinstance(new, type(old))
    assert (old, repr(old)) == (new, repr(new))
    assert pickle.loads(pickle.dumps(old)) == new


@pytest.mark.parametrize("name", ["tokenizer", "lazy_tokenizer"])
def test_a_tokenizer_encodes_and_renders(stored, name):
    tokenizer = stored(name)
    assert tokenizer.encode("<s>é") == [256, 195, 169]
    assert tokenizer.decode([256, 195, 169], skip_special_tokens=True) == "é"
    assert tokenizer.end_ids == {257}
    assert Renderer(tokenizer).render(CHAT).text == "<s>user\nHi 🦉</s><s>assistant\n"


def test_a_renderer_keeps_its_template_and_format(stored):
    renderer = stored("renderer")
    prompt = renderer.render(CHAT)
    assert (prompt.text, prompt.reply_format) == ("Hi 🦉!", stored("reply_format"))


@pytest.mark.parametrize(
    "name", ["prompt", "prompt_with_image", "prompt_shortened", "prompt_extended"]
)
def test_a_prompt_is_whole_and_can_be_extended(stored, name):
    old, new = stored(name), samples.values()[name]
    for field in ("ids", "text", "media", "tools", "dropped", "mask"):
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
def test_a_reply_starts_from_a_prompt(stored, name, text):
    tokenizer = Tokenizer.load(MODEL)
    stream = ReplyStream(tokenizer, stored(name))
    assert run(stream, tokenizer.encode(text)) == ("", "Hm", [("f", '{"n": 1}')])


def test_sampling_and_its_bad_words(stored):
    old, new = stored("sampling"), samples.values()["sampling"]
    assert dataclasses.replace(old, bad_words=new.bad_words) == new
    for bad_words in (old.bad_words, stored("bad_words")):
        assert (bad_words.words, bad_words.sequences) == (("owl", "é"), new.bad_words.sequences)
        assert bad_words.banned_after([*b"xow"]) == [*b"l"]


def test_a_model_report(stored):
    old, new = stored("model_report"), samples.values()["model_report"]
    assert type(old) is type(new)
    assert old.to_dict().keys() == new.to_dict().keys()
    assert (old.context_length, old.end_ids, old.modalities) == (4096, {257}, {"text", "image"})


def test_errors(stored):
    def facts(errors):
        return [(type(error), str(error), getattr(error, "param", None)) for error in errors]

    assert facts(stored("errors")) == facts(samples.values()["errors"])


def test_refusals(stored):
    old = stored("refusals")
    assert all(isinstance(error, InvalidInput) for error in old)
    assert [error.param for error in old] == ["messages", "chat_template", "json_schema"]
    assert "but the limit is 5" in str(old[0])


@needs_transformers
@pytest.mark.parametrize("release", [*RELEASES[1:], "today"])
def test_a_wrapped_transformers_tokenizer(release):
    from tokenlane.integrations.transformers import AutoTokenizer

    new = AutoTokenizer.from_pretrained(MODEL)
    path = HERE / release / "pickles" / "adapter.pickle"
    old = pickle.loads(pickle.dumps(new) if release == "today" else path.read_bytes())
    assert type(old) is type(new)
    assert old("<s>é").input_ids == [256, 195, 169]


@pytest.mark.parametrize("release", RELEASES)
def test_a_pickle_opens_in_a_process_that_has_imported_nothing(release):
    code = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)).__name__)"
    for name, kind in {"prompt_with_image": "Prompt", "model_report": "ModelReport"}.items():
        data = (HERE / release / "pickles" / f"{name}.pickle").read_bytes()
        assert subprocess.check_output([sys.executable, "-c", code], input=data).split() == [
            kind.encode()
        ]


def test_a_new_pickle_names_only_the_function_that_opens_it():
    named = set()

    class Watched(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    Watched(io.BytesIO(pickle.dumps(samples.values()))).load()
    assert named == {"tokenlane.stored.restore"}


def test_a_pickle_of_a_later_release_is_refused():
    restore, (kind, version, data) = Step([1]).__reduce__()
    assert restore(kind, version, data) == Step([1])
    with pytest.raises(LoadError, match="Upgrade tokenlane"):
        restore(kind, version + 1, data)


@pytest.mark.parametrize("release", RELEASES)
def test_bulk_output_is_written_as_it_was(release):
    command = ["encode", MODEL, "--input", HERE / "bulk_input.jsonl"]
    output = subprocess.check_output([sys.executable, "-m", "tokenlane", *command])
    assert output == (HERE / release / "bulk_output.jsonl").read_bytes()
    assert json.loads(output.splitlines()[0])["tokens"] == [*"An owl 🦉".encode()]
