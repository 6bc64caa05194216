import copy
import json
import pickle
import shutil

import pytest

from tests.chat.helpers import PLAIN, TOOL, calls, renderer, result, says, with_template
from tests.support import folder, load
from tokenlane import InvalidInput, Prompt, Renderer, Tokenizer

HI = says("user", "Hi")


def text(model, *messages, **options):
    chosen = with_template(model) if model[0].isupper() or "-ai" in model else renderer(model)
    return chosen.render(list(messages), **options).text


def test_a_template_that_writes_bos_gives_one_bos():
    assert renderer("llama-3.1").render([HI]).ids.count(128000) == 1


def test_null_content_is_empty_and_text_parts_are_joined():
    assert text("smollm2", says("user", None)) == text("smollm2", says("user", ""))
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert text("smollm2", says("user", parts)) == text("smollm2", says("user", "a\nb"))


def test_a_template_that_reads_only_parts_gets_them():
    source = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    assert text("gpt2", HI, chat_template=source) == "Hi"


@pytest.mark.parametrize(
    ("arguments", "written"),
    [('{"z":1,"a":"é"}', '{"z": 1, "a": "é"}'), ("", "{}"), (None, "{}"), ('{"a": ', '{"a": ')],
)
def test_arguments_as_clients_send_them(arguments, written):
    messages = [HI, calls(arguments), result()]
    before = copy.deepcopy(messages)
    assert f'"arguments": {written}}}\n</tool_call>' in text("qwen3", *messages, tools=[TOOL])
    assert messages == before


def test_a_template_that_needs_json_text_gets_it():
    written = text("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", HI, calls({"word": "é"}))
    assert '```json\n{"word": "é"}\n```' in written


def test_long_call_ids_are_shortened_for_a_template_that_refuses_them():
    long_id = "call_oIHazX6yQrB8hUwl4cRilFKj"
    written = text(
        "mistral-nemo", HI, calls(call_id=long_id), result(call_id=long_id), tools=[TOOL]
    )
    assert written.count('"4cRilFKj"') + written.count('"l4cRilFKj"') == 2


def test_a_tool_needs_no_description():
    assert "type f = () => any" in text("gpt-oss", HI, tools=[{"function": {"name": "f"}}])


@pytest.mark.parametrize("parameters", [{}, {"properties": {"word": {"type": "string"}}}])
@pytest.mark.parametrize("name", ["ByteDance-Seed-OSS", "CohereForAI-c4ai-command-r-plus-tool_use"])
def test_a_schema_needs_no_properties_and_they_need_no_descriptions(name, parameters):
    tool = {"type": "function", "function": {"name": "look_up", "parameters": parameters}}
    assert "def look_up(" in text(name, HI, tools=[tool])


def test_text_reasoning_and_a_call_all_reach_gpt_oss():
    reply = calls(reasoning="Hm.", reasoning_content="") | {"content": "One moment."}
    assert "Hm.\n\nOne moment." in text("gpt-oss", HI, reply, result(), tools=[TOOL])


def test_developer_is_system_where_the_template_lacks_it():
    assert text("smollm2", says("developer", "x"), HI) == text("smollm2", says("system", "x"), HI)


@pytest.mark.parametrize("model", ["gpt-oss", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"])
def test_opening_instructions_are_merged_where_only_one_is_read(model):
    written = text(model, says("system", "One."), says("developer", "Two."), HI)
    assert "One.\n\nTwo." in written


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "thinking"])
@pytest.mark.parametrize("model", ["qwen3", "gpt-oss"])
def test_reasoning_arrives_under_any_name(model, field):
    assert "Let me see" in text(model, HI, calls(**{field: "Let me see"}), result(), tools=[TOOL])


def test_reasoning_effort():
    assert "Reasoning: high" in text("gpt-oss", HI, reasoning_effort="high")
    assert text("qwen3", HI, reasoning_effort="none").endswith("</think>\n\n")
    explicit = {"enable_thinking": True}
    assert text("qwen3", HI, reasoning_effort="none", template_kwargs=explicit) == text("qwen3", HI)


def test_tool_choice_decides_what_the_reply_may_call():
    tools = [TOOL, {"type": "function", "function": {"name": "other"}}]
    named = {"type": "function", "function": {"name": "other"}}
    prompts = [
        renderer("qwen3").render([HI], tools=tools, tool_choice=choice)
        for choice in ("auto", "required", named, "none")
    ]
    assert [prompt.tools for prompt in prompts] == [tools, tools, tools[1:], None]
    assert len({prompt.text for prompt in prompts}) == 1


def test_prefill():
    begun = says("assistant", "It is")
    assert text("smollm2", HI, begun, continue_final_message=True).endswith("assistant\nIt is")
    thinking = says("assistant", None, reasoning="So")
    assert text("qwen3", HI, thinking, continue_final_message=True).endswith("<think>\nSo")


def test_named_templates(tmp_path):
    shutil.copy(folder("gpt2") / "tokenizer.json", tmp_path)
    sources = {"default": "D", "tool_use": "{{ tools[0].function.name }}", "rag": "R"}
    listed = [{"name": name, "template": source} for name, source in sources.items()]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    chosen = Renderer(Tokenizer.load(tmp_path))
    assert chosen.render([HI]).text == "D"
    assert chosen.render([HI], tools=[TOOL]).text == "look_up"
    assert chosen.render([HI], chat_template="rag").text == "R"
    with pytest.raises(InvalidInput, match="default, rag, tool_use"):
        chosen.render([HI], chat_template="other")


def test_the_openai_clients_own_messages_render():
    from openai.types.chat import ChatCompletionMessage

    reply = ChatCompletionMessage.model_validate(calls())
    assert text("qwen3", HI, reply, result()) == text("qwen3", HI, calls(), result())


def test_tojson_keeps_order_and_characters():
    variables = {"value": {"z": "a<b é", "a": 1.0}}
    for _ in range(2):
        written = text("gpt2", HI, chat_template="{{ value | tojson }}", template_kwargs=variables)
        assert written == '{"z": "a<b é", "a": 1.0}'


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("model", "messages", "options", "cause"),
    [
        ("smollm2", [HI], {"tools": [TOOL]}, "lacks tools"),
        ("smollm2", [says("user", [IMAGE])], {}, "lacks images"),
        ("smollm2", [HI, calls()], {}, "lacks tool calls"),
        ("qwen3", [says("narrator", "x")], {}, "lacks the role 'narrator'"),
        ("smollm2", [says("user", [{"type": "input_audio"}])], {}, "'input_audio'"),
        ("smollm2", [says("user", b"Hi")], {}, "decode bytes"),
        ("qwen3", [HI], {"template_kwargs": {"documents": []}}, "lacks documents"),
        ("Qwen3.5-4B", [says("system", "a"), says("system", [IMAGE]), HI], {}, "cannot contain"),
        ("smollm2", [], {}, "at least one"),
        ("smollm2", ["Hi"], {}, r"messages\[0\] must be an object"),
        ("smollm2", [says("user", 7)], {}, "not a string"),
        ("smollm2", [says("user", "x", extra=object())], {}, "only JSON values"),
        ("smollm2", [HI, says("user", "cut \ud83e")], {}, r"messages\[1\].content .* position 4"),
        ("qwen3", [HI], {"tools": [{"function": {"name": "\ud83e"}}]}, r"tools\[0\].* position 0"),
        ("qwen3", [HI], {"tools": [TOOL], "tool_choice": {"function": {"name": "x"}}}, "not in"),
        ("qwen3", [HI], {"template_kwargs": {"messages": []}}, "cannot set"),
        ("qwen3", [HI], {"continue_final_message": True, "add_generation_prompt": True}, "both"),
    ],
)
def test_what_cannot_be_rendered_is_refused_with_the_cause(model, messages, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        text(model, *messages, **options)


def test_a_prompt_is_a_frozen_picklable_value():
    prompt = renderer("qwen3").render([HI], tools=[TOOL])
    stored = pickle.dumps(prompt)
    assert pickle.loads(stored) == prompt != Prompt.from_ids(prompt.ids)
    assert len(stored) < 5000
    assert json.loads(json.dumps(prompt.ids)) == prompt.ids
    with pytest.raises(AttributeError):
        prompt.text = ""
    with pytest.raises(TypeError):
        prompt.ids.append(1)


def test_a_renderer_pickles_and_leaves_a_lazy_tokenizer_unloaded():
    lazy = Renderer(Tokenizer.load(folder("gpt2"), lazy=True), chat_template=PLAIN)
    assert "not loaded" in repr(lazy.tokenizer)
    ids = pickle.loads(pickle.dumps(lazy)).render([HI]).ids
    assert ids == load("gpt2").encode("user: Hi\nassistant:")


def test_changing_a_prompts_tools_changes_no_shared_value():
    prompt = Prompt.from_ids([1], tools=[TOOL])
    prompt.tools[0]["function"]["name"] = "x"
    assert prompt.tools == [TOOL]
