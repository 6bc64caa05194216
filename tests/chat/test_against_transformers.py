import functools
import json

import pytest

from tests import internals
from tests.chat.helpers import TOOL, calls, renderer, result, says, with_template
from tests.support import DATA_MODELS, conversations, data_files, folder, needs_transformers
from tokenlane import InvalidInput
from tokenlane.chat.messages.repairs import take_turns
from tokenlane.chat.messages.tool_forms import simpler_forms

pytestmark = needs_transformers
CHATS = ("bfcl", "mt-bench", "swe-agent", "tau-bench-airline")
# These fail in transformers on some conversations, and we repair them. tests/reply checks those.
REPAIRED = {"Kimi-K2-Instruct", "Kimi-K2-Thinking", "llama-cpp-deepseek-r1"}


@functools.cache
def host(model):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder(model))


def needed_variables(path):
    return {"functions": "[]", "datetime": "today"} if "firefunction" in path.name else {}


def transformers_text(path, messages, tools, **options):
    """None if it fails."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    variables = host("smollm2").special_tokens_map | {"documents": None} | options
    variables |= needed_variables(path)
    try:
        template = _compile_jinja_template(path.read_text())
        return template.render(messages=messages, tools=tools, **variables)
    except Exception:
        return None


@pytest.mark.parametrize("path", data_files("templates/*.jinja"))
def test_text_equals_apply_chat_template(path):
    """Messages that need no normalising go to both sides as they are."""
    dialogue = [says("user", " Hi\n"), says("assistant", "Hello é"), says("user", "a<b")]
    extra = needed_variables(path)
    exchange = [dialogue[0], calls({"word": "owl"}, content=""), result() | {"name": "look_up"}]
    cases = [
        (dialogue, None, {}),
        (dialogue[:2], None, {"add_generation_prompt": False}),
        (dialogue[:2], None, {"continue_final_message": True, "add_generation_prompt": False}),
        ([says("system", "Be brief."), *dialogue], None, {}),
        ([says("system", "Be brief."), *dialogue], [TOOL], {}),
        (exchange, [TOOL], {}),
    ]
    ours, compared = with_template(path.stem), 0
    traits = internals.chat_format(ours).traits
    if traits.call_notation or not traits.object_arguments:
        cases.pop()  # Its calls need normalising.
    for messages, tools, options in cases:
        try:
            expected = host("smollm2").apply_chat_template(
                messages,
                tools=tools,
                chat_template=path.read_text(),
                tokenize=False,
                **{"add_generation_prompt": True, **options, **extra},
            )
        except Exception:
            continue
        if tools and not traits.tools:
            assert "Looks a word up" not in expected
            continue
        assert ours.render(messages, tools=tools, template_kwargs=extra, **options).text == expected
        compared += 1
    assert compared


@pytest.mark.parametrize("path", data_files("templates/*.jinja"))
def test_real_conversations_render_as_in_transformers_or_would_lose_something_there(path):
    ours, compared = with_template(path.stem), 0
    for chat in (chat for name in CHATS for chat in conversations(name)[::5]):
        messages, tools = chat["messages"], chat.get("tools")
        try:
            prompt = ours.render(messages, tools=tools, template_kwargs=needed_variables(path))
        except InvalidInput:
            assert not is_whole_in_transformers(path, messages, tools), chat["id"]
            continue
        request = internals.conversation.conversation_of(prompt)
        chat_format = internals.chat_format(ours)
        shaped = chat_format.arranged(request)
        expected = transformers_text(path, shaped, request.tools, add_generation_prompt=True)
        if expected is None:  # Some templates fail on a tool that omits an optional field.
            forms = simpler_forms(request.tools or [])
            texts = (transformers_text(path, shaped, f, add_generation_prompt=True) for f in forms)
            expected = next(filter(None, texts), None)
        if expected is None:  # A text that was moved from beside its call may be out of turn.
            shaped = take_turns(shaped, chat_format.traits)
            expected = transformers_text(path, shaped, request.tools, add_generation_prompt=True)
        if expected is not None or path.stem not in REPAIRED:
            assert prompt.text == expected
            compared += 1
    assert compared


def is_whole_in_transformers(path, messages, tools):
    """Whether its text has each message, call and tool. Only then are we wrong to refuse."""
    messages, tools, labels = with_objects(messages), json.loads(json.dumps(tools)), []

    def label():
        labels.append(f"label{len(labels)}x")
        return labels[-1]

    for message in messages:
        message["content"] = message["content"] and label()
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = {"word": label()}
    for tool in tools or ():
        tool["function"]["description"] = label()
    text = transformers_text(path, messages, tools, add_generation_prompt=True) or ""
    return all(each in text for each in labels)


def with_objects(messages):
    messages = json.loads(json.dumps(messages))
    for message in messages:
        message["content"] = message["content"] or ""
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


@pytest.mark.parametrize("model", [*DATA_MODELS, "smollm2"])
def test_ids_equal_apply_chat_template(model):
    takes_tools = internals.chat_format(renderer(model)).traits.tools
    for chat in conversations("mt-bench")[:5] + conversations("bfcl")[:5] * takes_tools:
        tools = chat.get("tools")
        expected = host(model).apply_chat_template(
            with_objects(chat["messages"]), tools=tools, add_generation_prompt=True
        )
        assert renderer(model).render(chat["messages"], tools=tools).ids == expected["input_ids"]
