"""Formats that no row of the table has: each is derived from its template, or tools are refused."""

import json
import re

import pytest

from tests import internals
from tests.cli import command
from tests.engines.serving import replayed
from tests.grammar.calls import INVALID, TOOLS, VALID, allows, matcher_for, valid_calls
from tests.grammar.test_calls import walk
from tests.model.writers import tiny_folder
from tests.reply.formats.test_vectors import tiny
from tests.reply.replies import encode, run, template_holding, with_marker_tokens
from tests.reply.round_trip import renderer_for, round_trip
from tests.reply.test_round_trip import expected, one_of_each_shape
from tests.support import data, load
from tokenlane import InvalidInput, Renderer, ReplyStream

ASK = [{"role": "user", "content": "Go."}]
NAME, JSON = "{{ call.name }}", "{{ call.arguments | tojson }}"
OBJECT = '{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}'
VALUE = "{{ value if value is string else value | tojson }}"


def pairs(pair, separator=""):
    between = f"{{% if not loop.last %}}{separator}{{% endif %}}"
    return f"{{% for key, value in call.arguments.items() %}}{pair}{between}{{% endfor %}}"


def template(call, opener="", separator="", closer="", mentions=""):
    """ChatML, with calls written in these pieces."""
    return (
        f"{{# {mentions} #}}"
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
        f"{{% if message.tool_calls %}}{opener}"
        "{% for call in message.tool_calls | map(attribute='function') %}"
        f"{call}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}{closer}{{% endif %}}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ).replace("%}\n", "%}{{ '\\n' }}")


KEYWORDS = NAME + "(" + pairs("{{ key }}={{ value | tojson }}", ", ") + ")"
UNKNOWN = {
    "tags with attributes": template(
        f'<function name="{NAME}">'
        + pairs(f'<param name="{{{{ key }}}}">{VALUE}</param>')
        + "</function>",
        mentions="<tool_sep>",
    ),
    "a bare list": template(OBJECT, "[", ", ", "]"),
    "a list in a known tag": template(OBJECT, "<tool_call>[", ", ", "]</tool_call>"),
    "fenced Python": template(f"```tool_code\n{KEYWORDS}\n```", separator="\n"),
    "known pairs after a separator": template(
        f"<tool_call>{NAME}<tool_sep>\n"
        + pairs(f"<arg_key>{{{{ key }}}}</arg_key>\n<arg_value>{VALUE}</arg_value>\n")
        + "</tool_call>",
        separator="\n",
    ),
    "JSON after two markers": template(OBJECT, "<|python_start|><|python_end|>"),
    "other keys": template(f'<use>{{"tool": "{NAME}", "input": {JSON}}}</use>', separator="\n"),
    "an instruction before the reply": template(f"<use>{OBJECT}</use>").replace(
        "{% if add_generation_prompt %}",
        "{% if add_generation_prompt %}<|im_start|>system\nThink hard.<|im_end|>\n",
    ),
    "a name and JSON": template(f"<|run|>{NAME}\n{JSON}<|done|>", "<|calls|>", "", "<|/calls|>"),
}
# Nothing shows where a value ends, or of which type it is.
UNREADABLE = template(
    f"Running {NAME}:" + pairs(" {{ value }}"), mentions='<tool_call> arguments":'
)


def written(renderer, *calls):
    listed = [
        {"id": f"call{at}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for at, (name, arguments) in enumerate(calls)
    ]
    turn = {"role": "assistant", "content": "", "tool_calls": listed}
    whole = renderer.render([*ASK, turn], tools=TOOLS, add_generation_prompt=False).text
    return whole.rpartition("<|im_start|>assistant\n")[2].removesuffix("<|im_end|>\n")


@pytest.mark.parametrize("name", UNKNOWN)
@pytest.mark.parametrize("tokenizer", [lambda: load("smollm2"), with_marker_tokens])
def test_a_templates_own_calls_are_streamed_back(name, tokenizer):
    tok = tokenizer()
    renderer = Renderer(tok, chat_template=UNKNOWN[name])
    prompt = renderer.render(ASK, tools=TOOLS)
    assert prompt.reply_format.name == "derived"
    content, _, calls = run(ReplyStream(tok, prompt), encode(tok, written(renderer, *VALID)))
    assert (content, [(name, json.loads(text)) for name, text in calls]) == ("", VALID)
    prose = "See [1], f(x) and ```python\nfind(q=1)\n``` or {}."
    assert run(ReplyStream(tok, prompt), encode(tok, prose)) == (prose, "", [])


@pytest.mark.parametrize(
    "source",
    [
        template(f"✿RUN✿: {NAME}\n✿WITH✿: {JSON}", separator="\n"),
        template(f"[[call {NAME}]]{JSON}[[/call]]"),
        template(OBJECT, '{"tool_calls": [', ", ", "]}"),
    ],
    ids=["flowers", "brackets", "object"],
)
def test_a_call_whose_opener_is_no_prose_may_follow_text(source):
    tok = load("smollm2")
    renderer = Renderer(tok, chat_template=source)
    prompt = renderer.render(ASK, tools=TOOLS)
    text = f"Wait.{written(renderer, VALID[0])}"
    content, _, [(name, arguments)] = run(ReplyStream(tok, prompt), encode(tok, text))
    assert (content, (name, json.loads(arguments))) == ("Wait.", VALID[0])
    lazy = matcher_for(tiny(), prompt.reply_format, lazy=True)
    assert allows(lazy, tiny(), text)
    assert not allows(lazy, tiny(), f"Wait.{written(renderer, INVALID[0])}")


NUMBER = "{{ loop.index }}"


@pytest.mark.parametrize(
    "source",
    [
        template(f"<call index={NUMBER}>{OBJECT}</call>"),
        template(f"{NUMBER}. {OBJECT}", "<calls>", "\n", "</calls>"),
        template(f"<c>{OBJECT}</c>", "<calls n={{ message.tool_calls | length }}>", "", "</calls>"),
    ],
    ids=["attribute", "list", "count"],
)
def test_numbered_calls_are_all_read_and_can_be_forced(source):
    tok = load("smollm2")
    renderer = Renderer(tok, chat_template=source)
    prompt = renderer.render(ASK, tools=TOOLS)
    given = (VALID * 12)[:12]
    text = written(renderer, *given)
    content, _, calls = run(ReplyStream(tok, prompt), encode(tok, text))
    assert (content, [(name, json.loads(text)) for name, text in calls]) == ("", given)
    for lazy in (False, True):
        assert allows(matcher_for(tiny(), prompt.reply_format, lazy=lazy), tiny(), text)


@pytest.mark.parametrize(
    "call",
    [
        f"<c{NUMBER}>{OBJECT}</c{NUMBER}>",
        f"<call_{NUMBER}>{OBJECT}</call>",
        f"<call {{{{ '%02d' % loop.index }}}}>{OBJECT}</call>",
        f"<call {{{{ 'abcdefghijklmnop'[loop.index0] }}}}>{OBJECT}</call>",
        f"<call>{OBJECT}</call><end{NUMBER}>",
        f"<tool_call>{OBJECT}</tool_call><end{NUMBER}>",
    ],
)
def test_tools_are_refused_where_later_calls_would_be_misread(call, tmp_path):
    tok = load("smollm2")
    prompt = Renderer(tok, chat_template=template(call)).render(ASK, tools=TOOLS)
    with pytest.raises(InvalidInput, match="reply_format"):
        ReplyStream(tok, prompt)
    model = tiny_folder(tmp_path, {"chat_template.jinja": template(call)})
    report = command.call("inspect", model).stdout.decode()
    assert "markers change from one call to the next" in " ".join(report.split())


def test_a_bare_list_after_text_is_text():
    tok = load("smollm2")
    renderer = Renderer(tok, chat_template=UNKNOWN["a bare list"])
    text = f"See {written(renderer, VALID[0])}"
    stream = ReplyStream(tok, renderer.render(ASK, tools=TOOLS))
    assert run(stream, encode(tok, text)) == (text, "", [])


@pytest.mark.extended
@pytest.mark.parametrize("name", UNKNOWN)
def test_a_derived_format_has_a_strict_grammar(name):
    renderer = Renderer(load("smollm2"), chat_template=UNKNOWN[name])
    form = renderer.render(ASK, tools=TOOLS).reply_format
    forced = matcher_for(tiny(), form)
    for matcher in (forced, matcher_for(tiny(), form, lazy=True)):
        assert allows(matcher, tiny(), written(renderer, *VALID))
    assert not any(allows(forced, tiny(), written(renderer, call)) for call in INVALID)
    for seed in range(4):
        assert valid_calls(tiny(), form, walk(forced, form, seed))[1]


MESSAGES = (
    "{{ tools | tojson if tools }}{% for message in messages %}"
    "{% if message.reasoning_content %}<|bot|><|thought|>{{ message.reasoning_content }}<|stop|>"
    "{% endif %}{% set header = '<|bot|>' if message.role == 'assistant' else '<|other|>' %}"
    "{% if message.content %}{{ header }}<|text|>{{ message.content }}<|stop|>{% endif %}"
    "{% for call in message.tool_calls | map(attribute='function') %}"
    f"<|bot|>{NAME}<|json|>{JSON}<|stop|>"
    "{% endfor %}{{ '<|im_end|>' if message.role == 'assistant' }}{% endfor %}"
    "{{ '<|bot|>' if add_generation_prompt }}"
)


@pytest.mark.extended
@pytest.mark.parametrize("are_tokens", [False, True])
def test_a_turn_may_be_several_messages_of_which_a_call_begins_with_its_name(are_tokens):
    markers = re.findall(r"<\|[a-z]+\|>", MESSAGES) if are_tokens else []
    tok = load("smollm2").with_added_tokens(sorted(set(markers)), special=True)
    prompt = Renderer(tok, chat_template=MESSAGES).render(ASK, tools=TOOLS)
    prose = "<|thought|>Hm<|stop|><|bot|><|text|>So.<|stop|>"
    calls = 'find<|json|>{"q": "owl"}<|stop|><|bot|>now<|json|>{}<|stop|>'
    found = run(ReplyStream(tok, prompt), encode(tok, f"{prose}<|bot|>{calls}"))
    assert found == ("So.", "Hm", [("find", '{"q": "owl"}'), ("now", "{}")])
    assert allows(matcher_for(tok, prompt.reply_format), tok, calls)
    lazy = matcher_for(tok, prompt.reply_format, lazy=True)
    for text in (prose, calls, f"{prose}<|bot|>{calls}"):
        assert allows(lazy, tok, text), text
        assert text == prose or not allows(lazy, tok, text.replace('"owl"', "1")), text


@pytest.mark.parametrize("call", ["{{ message.tool_calls[loop.index0] | tojson }}", OBJECT])
@pytest.mark.parametrize("around", [("[", ", ", "]"), ("<use>", "</use><use>", "</use>")])
def test_a_call_in_openais_shape_is_read_whatever_the_order_of_its_keys(call, around):
    tok = load("smollm2")
    prompt = Renderer(tok, chat_template=template(call, *around)).render(ASK, tools=TOOLS)
    function = '"function": {"name": "find", "arguments": {"q": "owl"}}'
    calls = [f'{{"id": "a", "type": "function", {function}}}', f'{{{function}, "id": "b"}}']
    text = around[0] + around[1].join(calls) + around[2]
    found = run(ReplyStream(tok, prompt), encode(tok, text))
    assert found == ("", "", [("find", '{"q": "owl"}')] * 2)


def test_a_value_that_a_template_quotes_gets_its_type_from_the_schema():
    tok = load("smollm2")
    source = template(f"<|call|>{NAME}(" + pairs('{{ key }}="{{ value }}"', ", ") + ")<|/call|>")
    renderer = Renderer(tok, chat_template=source)
    given = [VALID[2], VALID[4], ("find", {"q": "12", "n": 12}), ("find", {"q": "", "n": "many"})]
    stream = ReplyStream(tok, renderer.render(ASK, tools=TOOLS))
    _, _, calls = run(stream, encode(tok, written(renderer, *given)))
    assert [(name, json.loads(text)) for name, text in calls] == given


def test_calls_that_look_like_any_code_can_be_forced_and_not_left_free_and_strict():
    renderer = Renderer(load("smollm2"), chat_template=template(f"```json\n{OBJECT}\n```"))
    form = renderer.render(ASK, tools=TOOLS).reply_format
    assert allows(matcher_for(tiny(), form), tiny(), written(renderer, VALID[0]))
    with pytest.raises(InvalidInput, match="any block of code"):
        matcher_for(tiny(), form, lazy=True)


def test_a_derived_format_recovers_from_a_missing_closer():
    tok = load("smollm2")
    prompt = Renderer(tok, chat_template=UNKNOWN["tags with attributes"]).render(ASK, tools=TOOLS)
    text = '<function name=find><param name="q">owl<param name="n">2</param></function>'
    assert run(ReplyStream(tok, prompt), encode(tok, text))[2] == [("find", '{"q": "owl", "n": 2}')]


@pytest.mark.parametrize("source", [UNREADABLE, f"To call, say RUN. {template_holding('')}"])
def test_tools_are_refused_where_no_format_reads_the_calls_back(source):
    """The model's own template has a format, which says nothing of this one."""
    tok = load("qwen3")
    renderer = Renderer(tok)
    with pytest.raises(InvalidInput, match="reply_format"):
        ReplyStream(tok, renderer.render(ASK, tools=TOOLS, chat_template=source))
    plain = ReplyStream(tok, renderer.render(ASK, chat_template=source))
    assert run(plain, encode(tok, "<think>Hm</think>Hi")) == ("Hi", "Hm", [])


@pytest.mark.extended
def test_a_server_reads_calls_in_the_format_of_the_template_that_a_request_brings():
    source = UNKNOWN["other keys"]
    with replayed("smollm2", "--trust-request-chat-template") as front:
        front.engine.says('<use>{"tool": "find", "input": {"q": "owl"}}</use>')

        def post(chat_template):
            body = {"messages": ASK, "tools": TOOLS, "chat_template": chat_template}
            return front.server.post("/v1/chat/completions", json=body)

        [call] = post(source).json()["choices"][0]["message"]["tool_calls"]
        assert call["function"] == {"name": "find", "arguments": '{"q": "owl"}'}
        refusal = post(UNREADABLE)
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "reply_format")
        assert len(front.engine.bodies) == 1


def comes_back(template, tok):
    """Whether real turns of each shape do, calls among them."""
    renderer, turns = renderer_for(template, tok), one_of_each_shape()
    try:
        return "calls" in {part for turn in turns for part in round_trip(renderer, *turn)}
    except (AssertionError, InvalidInput):
        return False


@pytest.mark.extended
def test_nine_in_ten_real_templates_need_no_row(monkeypatch):
    internals.hide_known_formats(monkeypatch)
    templates = [path for path in data("templates").glob("*.jinja") if "calls" in expected(path)[1]]
    # SmolLM2 has no format of its own to fall back on.
    tok = with_marker_tokens()
    missed = [path.stem for path in templates if not comes_back(path, tok)]
    assert len(missed) <= len(templates) / 10, missed
