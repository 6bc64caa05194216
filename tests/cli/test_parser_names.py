"""vLLM's parser names supply what a template does not show, and never overrule it."""

import pytest

from tests.cli.command import call
from tests.internals import chat_format, parts_of_serve
from tests.serving import ROOT
from tests.support import template_sweep
from tokenlane import ReplyStream

MODEL = ROOT / "tests/released/model"
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
# It lists the tools, and shows nothing of how to call one.
SILENT = "{{ tools | tojson }}" + TURNS


def renderer_for(template, *flags):
    return parts_of_serve(MODEL, "--chat-template", template, *flags).renderer


def read(renderer, text, tools=None):
    prompt = renderer.render([{"role": "user", "content": "Hi"}], tools=tools)
    stream = ReplyStream(renderer.tokenizer, prompt)
    for token_id in renderer.tokenizer.encode(text, add_special_tokens=False):
        stream.push(token_id)
    stream.finish("stop")
    return stream.message


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'),
        ("llama3_json", '{"name": "f", "parameters": {"a": 1}}'),
        ("pythonic", "[f(a=1)]"),
    ],
)
def test_a_name_supplies_the_calls_that_a_template_does_not_show(name, text):
    renderer = renderer_for(SILENT, "--tool-call-parser", name, "--reasoning-parser", "qwen3")
    message = read(renderer, f"<think>Hm</think>{text}", TOOLS)
    assert message["reasoning"] == "Hm"
    assert [each["function"]["name"] for each in message["tool_calls"]] == ["f"]


@pytest.mark.parametrize(
    ("name", "text", "template"),
    [
        ("mistral", "[THINK]Hm[/THINK]Yes", TURNS),
        (
            "granite",
            "Here is my thought process: Hm\nHere is my response: Yes",
            "{# <|tool_call|> <|start_of_role|> Here is my thought process: Here is my response: #}"
            + SILENT,
        ),
    ],
    ids=["no format", "another by default"],
)
def test_a_name_supplies_the_reasoning_that_a_format_lacks(name, text, template):
    assert read(renderer_for(template), text)["content"] == text
    message = read(renderer_for(template, "--reasoning-parser", name), text)
    assert (message["reasoning"].strip(), message["content"].strip()) == ("Hm", "Yes")


@pytest.mark.parametrize("path", template_sweep())
def test_a_wrong_name_changes_nothing_that_the_template_shows(path):
    def format_with(*flags):
        return chat_format(renderer_for(path, *flags)).reply_format

    own = format_with()
    named = format_with("--tool-call-parser", "kimi_k3", "--reasoning-parser", "seed_oss")
    for part in ("calls", "reasoning"):
        if own and getattr(own, part):
            assert getattr(named, part) == getattr(own, part)


@pytest.mark.parametrize(
    ("flag", "name", "words"),
    [
        ("--tool-call-parser", "hermez", "hermes"),
        ("--tool-call-parser", "xlam", "--reply-format"),
        ("--reasoning-parser", "plamo3", "--reply-format"),
    ],
)
def test_a_name_that_gives_no_format_stops_the_start(flag, name, words):
    done = call("serve", MODEL, "--chat-template", SILENT, flag, name)
    assert done.returncode == 1
    assert words in done.stderr.decode()
