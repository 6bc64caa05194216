"""Calls that a grammar forces into a JSON list, in place of the model's own format."""

import json

import pytest

from tests.engines.serving import QUESTION
from tests.reply.formats.vectors import FAMILIES
from tests.reply.replies import FORMATS, template_holding
from tests.serving import serve
from tests.support import folder, load

TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def server():
    engine = "tests.generation.custom_engines:TakesSchemas"
    with serve(folder("smollm2"), "--engine", engine, "--trust-request-chat-template") as server:
        yield server


@pytest.mark.parametrize("reasons", [False, True])
@pytest.mark.parametrize("name", [None, *FORMATS])
def test_the_forced_list_is_read_as_calls_in_every_format(server, name, reasons):
    family = FAMILIES.get(name)
    signs = next(iter(family.signs), [family.replies[0].text]) if family else ()
    markers = reasons and name and FORMATS[name].reasoning_markers
    reasoning = "Hm.".join(markers) + "\n\n" if markers else ""
    calls = json.dumps([{"name": "find", "arguments": {"n": n}} for n in range(2)])
    ids = load("smollm2").encode(f"{reasoning}{calls}<|im_end|>")
    request = {
        "messages": QUESTION,
        "chat_template": template_holding(" ".join(signs)),
        "tools": TOOLS,
        "tool_choice": "required",
    }
    body = {"chat_request": request, "generate_response": {"choices": [{"token_ids": ids}]}}
    answer = server.post("/v1/chat/completions/derender", json=body).json()
    message = answer["choices"][0]["message"]
    arguments = [call["function"]["arguments"] for call in message["tool_calls"]]
    assert arguments == ['{"n": 0}', '{"n": 1}']
    assert (message["content"], message["reasoning"]) == (None, "Hm." if markers else None)
