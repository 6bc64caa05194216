"""Bad words, reasoning before a grammar, and the check of that grammar, on any engine."""

import json
import shutil

import openai
import pytest

from tests.engines.replay import event, events
from tests.engines.serving import QUESTION, replayed
from tests.support import folder, load

JSON = {"response_format": {"type": "json_object"}}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.mark.parametrize("in_one_step", [False, True])
def test_a_bad_word_that_the_engine_lets_through_is_sampled_again(front, in_one_step):
    tok = load("qwen3")
    wish = tok.encode("A lantern fish and a lantern fish.")
    fish, pole = tok.encode(" fish pole")

    def script(body):
        rest = wish[len(body["prompt"]) - 1 :]
        if str(fish) in (body["logit_bias"] or ()):
            return events([pole] * len(rest))
        return [event(rest, "stop")] if in_one_step else events(rest)

    front.engine.script = script
    [choice] = front.complete([1], bad_words=["lantern fish"], max_tokens=20).choices
    assert (choice.text, choice.finish_reason) == ("A lantern pole and a lantern pole.", "stop")
    assert {len(body["prompt"]) + body["max_tokens"] for body in front.engine.bodies} == {21}

    front.engine.script = lambda body: events(wish[len(body["prompt"]) - 1 :])
    with pytest.raises(openai.InternalServerError, match="banned token"):
        front.complete([1], bad_words=["lantern fish"])


def test_more_bad_words_than_an_engine_takes_are_still_banned(front):
    tok = load("qwen3")
    spelled = (tok.decode([token_id]) for token_id in range(3000, 20_000))
    words = [word for word in spelled if word.isalpha() and len(tok.encode(f" {word}")) == 1][:900]
    [last] = tok.encode(f" {words[-1]}")
    front.engine.script = lambda body: events(
        [0 if str(last) in (body["logit_bias"] or ()) else last]
    )
    assert front.complete([1], bad_words=words).choices[0].text == "!"
    assert len(front.engine.bodies) == 2
    assert all(len(body["logit_bias"] or ()) <= 1024 for body in front.engine.bodies)


def test_a_bad_word_under_a_grammar_is_never_a_success(front):
    front.engine.says('{"a": " fish"}')
    with pytest.raises(openai.InternalServerError, match="bad_words"):
        front.chat(bad_words=["fish"], **JSON, **NO_THINKING)


@pytest.mark.parametrize(
    ("free", "prefill", "max_tokens", "expected"),
    [
        ("<think>a</think>b c", None, 9, "<think>a</think>{}"),
        ("b c", None, 9, "{}"),
        ("<|im_end|>", None, 9, "{}"),
        ("a</think>b c", "Hm", 9, "a</think>{}"),
        ("a</think>b", "Hm", 2, "a</think>"),
    ],
)
def test_a_grammar_is_passed_on_once_reasoning_has_ended(
    front, free, prefill, max_tokens, expected
):
    tok = load("qwen3")
    front.engine.script = lambda body: events(
        tok.encode("{}" if "structured_outputs" in body else free)
    )
    begun = [{"role": "assistant", "reasoning": prefill}] if prefill else []
    options = {"continue_final_message": bool(prefill), "return_token_ids": True, **JSON}
    reply = front.chat([*QUESTION, *begun], max_tokens=max_tokens, **options)
    ids = reply.choices[0].token_ids
    assert tok.decode(ids) == expected
    if expected.endswith("{}"):
        free_request, last_request = front.engine.bodies
        assert last_request["prompt"] == reply.prompt_token_ids + ids[:-1]
        assert set(map(int, free_request["logit_bias"])) == tok.end_ids
        assert last_request["logit_bias"] is None


@pytest.mark.extended
@pytest.mark.parametrize(
    ("closer", "free", "expected"),
    [
        ("<|im_start|>answer", "a<|im_start|>call b", "a<|im_start|>answer{}"),
        ("</think", "a</think> b", "a</think{}"),
    ],
)
def test_reasoning_ends_at_a_closer_of_several_tokens(closer, free, expected, tmp_path):
    tok = load("smollm2")
    fields = {"thinking": {"open": "<think>", "close": closer}, "content": {}}
    config = {
        "eos_token": "<|im_end|>",
        "chat_template": "{{ messages[0].content }}A:<think>",
        "response_template": {"start_anchor": "A:", "fields": fields},
    }
    shutil.copy(folder("smollm2") / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with replayed("smollm2", files=tmp_path) as front:
        front.engine.script = lambda body: events(
            tok.encode("{}" if "structured_outputs" in body else free)
        )
        reply = front.chat(return_token_ids=True, **JSON)
    assert tok.decode(reply.choices[0].token_ids) == expected


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('{"a":"b"}', None),
        ('{\n  "a" : "\\u00e9 \\/ \\" \\\\"\n}\n', None),
        ('{"a": "<tool_response>"}', None),
        ("Sure! Here it is.", "reasoning parser"),
        ('{"a": 7}', "at #/a, 7 is not"),
        ('{"a": "b"', "not JSON"),
        ("{" + "\n" * 1500, "whitespace"),
    ],
)
def test_a_reply_that_leaves_its_grammar_is_an_error(front, text, fault):
    schema = {"properties": {"a": {"type": "string"}}, "type": "object"}
    options = {"structured_outputs": {"json": schema}, **NO_THINKING}
    front.engine.says(text)
    if fault:
        with pytest.raises(openai.InternalServerError, match=fault):
            front.chat(**options)
    else:
        assert front.content(**options) == text


def test_a_reply_that_ends_inside_its_reasoning_gives_no_promised_answer(front):
    front.engine.says("<think>Hm.")
    with pytest.raises(openai.InternalServerError, match="does not fit its schema"):
        front.chat(**JSON)


def test_free_text_in_place_of_a_forced_call_is_an_error(front):
    front.engine.says("I would rather not.")
    options = {
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "tool_choice": "required",
    }
    with pytest.raises(openai.InternalServerError, match="did not keep to the grammar"):
        front.chat(**options)
