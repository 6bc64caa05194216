import json

import pytest

from tests.cli.command import call
from tests.diagnosis.models import (
    CLOSE,
    MARKERS,
    PAUSE,
    TEMPLATE,
    chat_model,
    edited,
    faults,
    findings,
)
from tests.model.writers import (
    BYTES,
    CONTROL,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    convert_to_gguf,
    tiny_tokenizer,
    write_gguf,
)
from tests.support import data, folder

pytestmark = pytest.mark.usefixtures("without_transformers")

TOKENS = [*BYTES, "ab", "<s>", "</s>", *MARKERS]
TYPES = [NORMAL] * 257 + [CONTROL] * 5
CONTENT = "{{ m.content }}"


@pytest.fixture
def original(tmp_path):
    return chat_model(tmp_path / "original")


def converted(tmp_path, template=TEMPLATE, **changes):
    tokenizer = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": TOKENS,
        "token_type": TYPES,
        "merges": ["a b"],
        "bos_token_id": 257,
        "eos_token_id": CLOSE,
        "add_bos_token": True,
    }
    values = {"tokenizer.chat_template": template}
    return write_gguf(tmp_path / "model.gguf", values, **tokenizer | changes)


def with_type(token_id, kind):
    return [kind if index == token_id else old for index, old in enumerate(TYPES)]


def test_a_faithful_gguf_is_equal_whatever_its_padding(tmp_path, original):
    gguf = converted(tmp_path, tokens=[*TOKENS, "[PAD262]"], token_type=[*TYPES, UNUSED])
    assert faults(gguf, "--against", original) == {}
    found = findings(original, "--against", gguf)
    topics = ("vocabulary", "ids", "stop ids", "prompts", "masks")
    assert [found[topic].level for topic in topics] == ["ok"] * 5


def test_a_normalizer_that_no_gguf_has_is_only_noted(tmp_path, original):
    composing = {"tokenizer.json": tiny_tokenizer() | {"normalizer": {"type": "NFC"}}}
    model = chat_model(tmp_path / "composing", files=composing)
    finding = findings(converted(tmp_path), "--against", model)["ids"]
    assert finding.level == "ok"
    assert "NFC" in finding.text
    assert list(faults(original, "--against", model)) == ["ids"]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("changes", "topic", "evidence"),
    [
        ({"tokens": [*TOKENS[:-1], "<|wait|>"]}, "vocabulary", "The id 261 is '<|wait|>' here"),
        ({"tokens": TOKENS[:-1], "token_type": TYPES[:-1]}, "vocabulary", "The id 261 is '' here"),
        ({"token_type": with_type(256, CONTROL)}, "vocabulary", "'ab' (256) is a special token"),
        ({"token_type": with_type(PAUSE, USER_DEFINED)}, "vocabulary", "only in the other"),
        ({"token_type": with_type(PAUSE, NORMAL)}, "ids", "The text '<|pause|>' has"),
        ({"add_bos_token": False}, "ids", "With add_special_tokens, '' has nothing here"),
        ({"add_eos_token": True}, "ids", "With add_special_tokens"),
        ({"eos_token_id": 258}, "stop ids", "Here the EOS is '</s>' (258)"),
        ({"eot_token_id": PAUSE}, "stop ids", "'<|pause|>' (261)"),
        ({"template": None}, "prompts", "refused only here"),
        ({"template": edited(CONTENT, "{{ m.content | trim }}")}, "prompts", "é <b>"),
        ({"template": edited("tools | tojson", "tools | tojson(indent=1)")}, "prompts", '"tools"'),
        ({"template": edited(CONTENT, "{{ m.thinking }}" + CONTENT)}, "prompts", "Qthought"),
        ({"template": edited("m.role + ", "m.role[:4] + ")}, "masks", "The loss is on"),
        ({"template": edited("<tool_call>", "<tool_call> ")}, "masks", "tool_calls"),
    ],
)
def test_each_kind_of_difference_is_shown(tmp_path, original, changes, topic, evidence):
    found = faults(converted(tmp_path, **changes), "--against", original)
    assert found[topic].startswith("problem")
    assert evidence in found[topic]


def test_a_lost_merge_is_shown_with_the_smallest_text(tmp_path, original):
    tokenizer = tiny_tokenizer()
    tokenizer["model"]["merges"] = []
    model = chat_model(tmp_path / "unmerged", files={"tokenizer.json": tokenizer})
    assert faults(model, "--against", original) == {
        "ids": "problem: The text 'ab' has 'a' (97), 'b' (98) here, and 'ab' (256) in the other."
    }


def test_a_further_stop_in_one_folder_is_a_difference(tmp_path, original):
    stops = {"generation_config.json": {"eos_token_id": [258, CLOSE]}}
    model = chat_model(tmp_path / "more", files=stops)
    assert list(faults(original, "--against", model)) == ["stop ids"]


def test_another_end_of_turn_in_the_template_changes_no_stop_ids(original):
    template = edited("<|close|>", "<|pause|>")
    found = faults(original, "--chat-template", template, "--against", original)
    assert list(found) == ["end of turn", "prompts", "masks"]


def test_a_given_template_is_compared_with_the_other_models_own(original):
    template = edited("{% for m", "{% if messages[-1].content == 'Qnext' %}!{% endif %}{% for m")
    found = faults(original, "--chat-template", template, "--against", original)
    request = found["prompts"].partition("The input is ")[2]
    assert json.loads(request) == {"messages": [{"role": "user", "content": "Qnext"}]}
    assert b"!" in call("render", original, request, "--chat-template", template).stdout


def test_another_model_that_does_not_load_is_a_problem(tmp_path, original):
    (tmp_path / "empty").mkdir()
    assert list(faults(original, "--against", tmp_path / "empty")) == ["other model"]


@pytest.mark.extended
@pytest.mark.parametrize(("vocabulary", "name"), [("gpt-2", "gpt2"), ("bert-bge", "bert")])
def test_llama_cpps_files_equal_their_originals(vocabulary, name):
    gguf = data("gguf", f"ggml-vocab-{vocabulary}.gguf")
    assert list(faults(gguf, "--against", folder(name))) == ["chat"]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "pre", "level"),
    [
        ("smollm2", "smollm", "ok"),
        ("smollm2", "gpt-2", "problem"),
        ("qwen3", "qwen2", "ok"),
        ("qwen3", "llama-bpe", "problem"),
        ("gpt-oss", "gpt-4o", "ok"),
        ("gpt-oss", "llama-bpe", "problem"),
    ],
)
def test_only_the_right_split_gives_a_real_models_ids(tmp_path, name, pre, level):
    gguf = convert_to_gguf(folder(name), tmp_path / "model.gguf", pre)
    found = findings(gguf, "--against", folder(name))
    assert (found["vocabulary"].level, found["ids"].level) == ("ok", level)
