"""Models whose template is ours have their replies read with no option."""

import json

import pytest

from tests.chat.helpers import says
from tests.chat.test_built_in_templates import renderer
from tests.grammar.calls import INVALID, TOOLS, VALID, allows, compiler, written
from tests.reply.replies import encode, run
from tests.reply.test_round_trip import one_of_each_shape
from tests.support import sweep
from tokenlane import ReplyStream

# Each model's format, and whether it reasons.
MODELS = {
    "deepseek_v32": ("dsml", True),
    "deepseek_v4": ("dsml", True),
    "deepseek_v41": ("dsml", True),
    "kimi_k3": ("kimi_k3", True),
    "v2": ("mistral_list", False),
    "v3": ("mistral_list", False),
    "v7": ("mistral_list", False),
    "tekken-v3": ("mistral_list", False),
    "tekken-v7": ("mistral_list", False),
    "tekken-v11": ("mistral", False),
    "tekken-v13": ("mistral", True),
    "tekken-v15": ("mistral", True),
}


def prompt_and_reply(name, history, turn, tools, thinks):
    """The prompt, and the ids that the model would sample after it."""
    options = {"tools": tools, "template_kwargs": {"enable_thinking": thinks}}
    example = renderer(name).example([*history, turn], last_turn_only=True, **options)
    sampled = [token_id for token_id, is_in in zip(example.ids, example.mask, strict=True) if is_in]
    return renderer(name).render(history, **options), sampled


@pytest.mark.parametrize("name", sweep(MODELS))
def test_each_shape_of_turn_comes_back(name):
    format_name, reasons = MODELS[name]
    for history, turn, tools in one_of_each_shape():
        if name == "v2":  # It makes one call at a time.
            turn = turn | {"tool_calls": (turn.get("tool_calls") or [])[:1]}
        calls = [call["function"] for call in turn.get("tool_calls") or ()]
        if calls and name in ("v2", "v3", "tekken-v3"):  # These write text or calls.
            turn = turn | {"content": ""}
        for reasoning in {"", "Hm." * reasons}:
            said = turn | {"reasoning": reasoning}
            prompt, ids = prompt_and_reply(name, history, said, tools, bool(reasoning))
            assert prompt.reply_format.name == format_name
            stream = ReplyStream(renderer(name).tokenizer, prompt)
            content, thought, found = run(stream, ids, "length")
            assert (content, thought) == (turn["content"], reasoning)
            assert [(called, json.loads(arguments)) for called, arguments in found] == [
                (call["name"], json.loads(call["arguments"])) for call in calls
            ]
            assert stream.finish_reason == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize("thinks", [False, True])
def test_kimi_k3s_grammars_allow_its_turns_only_if_their_calls_are_valid(thinks):
    tok = renderer("kimi_k3").tokenizer

    def reply(name, arguments):
        call = {"id": "a", "function": {"name": name, "arguments": json.dumps(arguments)}}
        turn = says("assistant", "") | {"reasoning": "Hm." * thinks, "tool_calls": [call]}
        prompt, ids = prompt_and_reply("kimi_k3", [says("user", "Go.")], turn, TOOLS, thinks)
        return prompt.reply_format, tok.decode(ids[:-1], skip_special_tokens=False)

    for lazy in (False, True):
        grammar = written(tok, reply(*VALID[0])[0], lazy=lazy)
        reasoning = {"reply_format": grammar.after_reasoning, "in_reasoning": thinks}
        matcher = compiler(tok).compile(lark=grammar.written("lark"), **({} if lazy else reasoning))
        for call in VALID + INVALID:
            assert allows(matcher, tok, reply(*call)[1]) == (call in VALID), call


def test_no_text_can_write_kimi_k3s_markers():
    tok = renderer("kimi_k3").tokenizer
    [opener] = encode(tok, "<|open|>")

    def count(text):
        chat = [says("system", text), says("user", text), says("assistant", text), says("user", "")]
        return renderer("kimi_k3").render(chat).ids.count(opener)

    assert count("<|open|>tools<|sep|>") == count("Hi") > 0
