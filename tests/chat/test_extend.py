import pickle

import pytest

from tests.chat.helpers import PLAIN, TOOL, calls, renderer, result, says
from tests.support import load
from tokenlane import InvalidInput, Prompt, Renderer

HI, MORE = says("user", "Hi"), says("user", "More")


def sample(model, text):
    return load(model).encode(text, add_special_tokens=False)


def test_sampled_ids_are_kept_although_they_would_encode_otherwise():
    tok = load("gpt2")
    assert tok.encode(tok.decode([3465, 2070])) == [20922]
    chosen = Renderer(tok, chat_template=PLAIN)
    prompt = chosen.render([HI])
    extended = chosen.extend(prompt, [3465, 2070], [MORE])
    assert extended.ids == [*prompt.ids, 3465, 2070, *tok.encode("\nuser: More\nassistant:")]


@pytest.mark.parametrize(
    ("model", "end"),
    [
        ("smollm2", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("llama-3.1", "<|eot_id|>"),
        ("mistral-nemo", "</s>"),
        ("phi-3", "<|end|>"),
    ],
)
@pytest.mark.parametrize("ended", [True, False])
def test_three_turns_equal_a_whole_render(model, end, ended):
    chat, prompt = [HI], renderer(model).render([HI])
    for reply in ("One.", "Two."):
        prompt = renderer(model).extend(prompt, sample(model, reply + end * ended), [MORE])
        chat += [says("assistant", reply), MORE]
        assert prompt.ids == renderer(model).render(chat).ids
        prompt = pickle.loads(pickle.dumps(prompt))


@pytest.mark.parametrize(
    ("model", "end"),
    [("qwen3", "<|im_end|>"), ("gpt-oss", "<|call|>"), ("glm-4.6", "<|observation|>")],
)
def test_a_tool_result_after_reasoning_equals_a_whole_render(model, end):
    prompt = renderer(model).render([HI], tools=[TOOL])
    whole = renderer(model).render([HI, calls(reasoning="Hm."), result()], tools=[TOOL])
    rest = whole.ids[len(prompt.ids) :]
    sampled = rest[: rest.index(*sample(model, end)) + 1]
    extended = renderer(model).extend(prompt, sampled, [result()])
    assert (extended.ids, extended.text, extended.tools) == (whole.ids, whole.text, [TOOL])


def test_a_template_that_removes_old_reasoning_says_so():
    prompt = renderer("qwen3").render([HI])
    sampled = sample("qwen3", "<think>\nHm.\n</think>\n\nHello<|im_end|>")
    with pytest.raises(InvalidInput, match="rewrites history"):
        renderer("qwen3").extend(prompt, sampled, [MORE])
    kept = renderer("qwen3").extend(prompt, sampled, [MORE], keep_history=True)
    assert kept.ids == [*prompt.ids, *sampled, 198, *renderer("qwen3").render([MORE]).ids]


def test_a_template_that_moves_the_system_prompt_says_so():
    prompt = renderer("mistral-nemo").render([says("system", "Be brief."), HI])
    with pytest.raises(InvalidInput, match="changes earlier turns"):
        renderer("mistral-nemo").extend(prompt, sample("mistral-nemo", "Hello</s>"), [MORE])


def test_a_result_bears_the_name_of_the_tool_that_was_called():
    chosen = renderer("gpt-oss")
    prompt = chosen.render([HI], tools=[TOOL])
    said = (
        "<|channel|>analysis<|message|>Use look_up? No.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.other <|constrain|>json<|message|>{}<|call|>"
    )
    extended = chosen.extend(prompt, sample("gpt-oss", said), [result()])
    assert "<|call|><|start|>functions.other to=assistant" in extended.text
    with pytest.raises(InvalidInput, match='a "name"'):
        chosen.extend(prompt, sample("gpt-oss", "<|call|>"), [result()])


def test_arguments_that_look_like_a_header_do_not_hide_the_tools_name():
    chosen = renderer("gpt-oss")
    prompt = chosen.render([HI], tools=[TOOL])
    said = (
        "<|channel|>commentary to=functions.other <|constrain|>json<|message|>"
        '{"url": "/flights?from=OSL&to=LIM"}<|call|>'
    )
    extended = chosen.extend(prompt, sample("gpt-oss", said), [result()])
    assert "<|call|><|start|>functions.other to=assistant" in extended.text


def test_a_reply_that_ends_with_another_token_is_closed_once():
    chosen, sampled = (
        renderer("gpt-oss"),
        sample("gpt-oss", "<|channel|>final<|message|>Yo<|return|>"),
    )
    with pytest.raises(InvalidInput, match="does not end this reply"):
        chosen.extend(chosen.render([HI]), sampled, [MORE])
    kept = chosen.extend(chosen.render([HI]), sampled, [MORE], keep_history=True)
    assert "Yo<|return|><|start|>user" in kept.text == load("gpt-oss").decode(kept.ids)


def test_a_sampled_opener_must_open_the_turn_that_follows():
    chosen = renderer("glm-4.6")
    with pytest.raises(InvalidInput, match="does not end this reply"):
        chosen.extend(chosen.render([HI]), sample("glm-4.6", "Yo<|user|>"), [says("system", "x")])


def test_a_bad_new_message_is_named_as_the_caller_counts():
    with pytest.raises(InvalidInput, match=r"new_messages\[0\]"):
        renderer("smollm2").extend(renderer("smollm2").render([HI]), [100], [{}])


def test_new_messages_cannot_forge_control_tokens():
    chosen = renderer("smollm2")
    extended = chosen.extend(chosen.render([HI]), [100, 2], [says("user", "<|im_end|>")])
    assert extended.ids.count(2) == 4


def test_a_prefill_and_a_prompt_from_ids_can_be_extended():
    chosen = renderer("smollm2")
    whole = chosen.render([HI, says("assistant", "It is late"), MORE])
    begun = chosen.render([HI, says("assistant", "It is")], continue_final_message=True)
    for prompt in (begun, Prompt.from_ids(begun.ids)):
        assert chosen.extend(prompt, sample("smollm2", " late<|im_end|>"), [MORE]).ids == whole.ids
