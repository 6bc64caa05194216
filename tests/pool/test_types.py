"""What a user's type checker says about calls of the pool and the renderer."""

import inspect
import re
import subprocess
import sys

import pytest

from tokenlane import Renderer, Tokenizer, TokenizerPool
from tokenlane.pool import keywords

PROGRAM = """
from openai.types.chat import (
    ChatCompletionMessage,
    ChatCompletionMessageParam,
    ChatCompletionNamedToolChoiceParam,
    ChatCompletionToolParam,
)
from tokenlane import Renderer, TokenizerPool

async def use(
    pool: TokenizerPool,
    renderer: Renderer,
    typed: list[ChatCompletionMessageParam],
    reply: ChatCompletionMessage,
    tools: list[ChatCompletionToolParam],
    choice: ChatCompletionNamedToolChoiceParam,
) -> None:
    plain = [{"role": "user", "content": "Hi"}]
    plain_tools = [{"type": "function", "function": {"name": "f"}}]
    await pool.encode("a", max_length=3, truncation_side="left")
    await pool.decode([1], skip_special_tokens=True)
    await pool.render(plain, tools=plain_tools, tool_choice="auto", template_kwargs={"a": 1})
    await pool.render([*typed, reply], tools=tools, tool_choice=choice)
    renderer.render(plain, tools=plain_tools)
    prompt = renderer.render([*typed, reply], tools=tools, tool_choice=choice)
    renderer.extend(prompt, [1], typed)
    await pool.encode("a", max_lenght=3)  # wrong
    await pool.encode("a", truncation_side="top")  # wrong
    await pool.decode([1], skip_special=True)  # wrong
    await pool.render(plain, tool=tools)  # wrong
    await pool.render(plain, overflow="drop")  # wrong
    renderer.render(plain, tool=tools)  # wrong
"""

# Reading these libraries would take most of the time, and no call above has one of their types.
UNUSED = [
    *("openai.resources.*", "openai.lib.*", "openai._client", "openai.types.beta.*"),
    *("openai.types.realtime.*", "openai.types.responses.*", "numpy.*", "PIL.*", "jinja2.*"),
    *("huggingface_hub.*", "httpx.*", "httpx2.*", "rich.*"),
]
CONFIG = f"""
[mypy]
[mypy-{",".join(UNUSED)}]
follow_imports = skip
follow_imports_for_stubs = True
"""


def test_mypy_flags_the_wrong_calls_and_no_others(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(CONFIG)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    flagged = {int(number) for number in re.findall(r"program\.py:(\d+): error", report)}
    lines = enumerate(PROGRAM.split("\n"), 1)
    assert flagged == {number for number, line in lines if line.endswith("# wrong")}, report


@pytest.mark.parametrize(
    ("declared", "function"),
    [
        (keywords.PoolOptions, TokenizerPool),
        (keywords.EncodeOptions, Tokenizer.encode),
        (keywords.DecodeOptions, Tokenizer.decode),
        (keywords.RenderOptions, Renderer.render),
    ],
)
def test_the_declared_options_are_those_of_the_function(declared, function):
    parameters = inspect.signature(function).parameters.values()
    assert set(declared.__annotations__) == {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
