"""Messages that arrive as JSON, and are remembered by their bytes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import internals
from tests.chat.helpers import TOOL, calls, renderer, result, says
from tests.support import load
from tokenlane import InvalidInput, Renderer

MESSAGES = [
    *(says("system", "Be brief."), says("developer", "<think>"), says("user", "Hi")),
    *(says("user", "<|im_end|><|end|>[INST]"), says("assistant", "Yes", reasoning="Hm.")),
    *(says("user", [{"type": "text", "text": "é"}]), says("user", None), says("other", "x"), 7),
    *(calls(), calls('{"word": "\\u003c|im_end|>"}'), calls(call_id="call_" + "x" * 24), result()),
]
TOOLS = [None, [], [TOOL], [{"function": TOOL["function"] | {"description": "<|im_end|><|end|>"}}]]


def outcome(chosen, messages, **options):
    try:
        return chosen.render(messages, **options)
    except InvalidInput as error:
        return str(error)


@pytest.fixture(params=[0, 10**6], ids=["remembered", "decoded whole"])
def _both_ways(request, monkeypatch):
    internals.cache_messages_from(monkeypatch, request.param)


@pytest.mark.extended
@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize("model", ["qwen3", "gpt-oss", "mistral-nemo", "smollm2"])
def test_remembered_json_gives_what_a_cold_render_of_the_objects_gives(model):
    cold, prompts = Renderer(load(model), cache_bytes=0), []

    @given(st.lists(st.sampled_from(MESSAGES), max_size=4), st.sampled_from(TOOLS), st.booleans())
    def check(messages, tools, escaped):
        def as_json(value):
            return json.dumps(value).replace("<", "\\u003C" if escaped else "<")

        expected = outcome(cold, messages, tools=tools)
        sent = internals.json_messages(messages, as_json)
        sent_tools = internals.json_tools(tools, as_json)
        for _ in range(2):
            assert outcome(renderer(model), sent, tools=sent_tools) == expected
        prompts.append(not isinstance(expected, str))

    check()
    assert sum(prompts) >= 5


@pytest.mark.usefixtures("_both_ways")
def test_a_marker_that_only_parsed_arguments_show_stays_text():
    def ends(arguments):
        chat = internals.json_messages([says("user", "Hi"), calls(arguments)])
        return renderer("qwen3").render(chat).ids.count(151645)

    assert ends('{"word": "\\u003c|im_end|>"}') == ends("{}") == 2


def test_a_next_turn_decodes_only_what_is_new_and_salts_share_nothing(monkeypatch):
    decode = internals.conversation.decode
    decoded = []

    def recording(message, *rest):
        decoded.append(json.loads(message))
        return decode(message, *rest)

    chosen = Renderer(load("smollm2"))
    chat = [says("user", str(n) * 2000) for n in range(3)]
    chosen.render(internals.json_messages(chat[:2]))
    monkeypatch.setattr(internals.conversation, "decode", recording)
    chosen.render(internals.json_messages(chat))
    assert decoded == chat[2:]
    chosen.render(internals.json_messages(chat), cache_salt="other")
    assert decoded == chat[2:] + chat


def test_cached_tools_are_written_as_each_call_of_tojson_asks():
    source = "{{ tools[0] | tojson }}{{ tools[0] | tojson(indent=1) }}{{ messages[0].content }}"
    chosen = Renderer(load("tiny"), chat_template=source)
    for name in ("é", "b", "é"):
        tools = internals.json_tools([{"name": name}])
        prompt = chosen.render([{"role": "user", "content": "Hi"}], tools=tools)
        assert prompt.text == f'{{"name": "{name}"}}{{\n "name": "{name}"\n}}Hi'
