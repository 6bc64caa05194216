"""A scripted Qwen3 that looks two cities up, and then answers."""

import json

from tests.engines.replay import events
from tests.support import load

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's weather.", "parameters": SCHEMA}
CHAT_TOOL = {"type": "function", "function": FUNCTION}
RESPONSES_TOOL = {"type": "function", **FUNCTION}
MESSAGES_TOOL = {"name": "weather", "description": "Today's weather.", "input_schema": SCHEMA}
ASK = {"role": "user", "content": "Oslo or Lima?"}
ANSWER = "Lima is warmer 🦉"


def call(name, **arguments):
    written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{written}\n</tool_call>"


def thinks(thought):
    return f"<think>\n{thought}\n</think>\n\n"


TURNS = [
    thinks("First Oslo.") + "Let me look.\n" + call("weather", city="Oslo"),
    thinks("Then Lima.") + call("weather", city="Lima"),
    thinks("Compare.") + ANSWER,
]


def play(engine, turns=TURNS):
    """The engine gives the turn that fits the number of results in its prompt."""
    tok = load("qwen3")

    def script(body):
        turn = turns[min(tok.decode(body["prompt"]).count("</tool_response>"), len(turns) - 1)]
        return events(tok.encode(f"{turn}<|im_end|>"))

    engine.script = script


def last_prompt(engine):
    return load("qwen3").decode(engine.bodies[-1]["prompt"])


def sent_events(response):
    """The data of a stream's events. A named event must have its name as its type."""
    assert response.status_code == 200, response.text
    found = []
    for block in response.text.split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in block.splitlines())
        if fields["data"] != "[DONE]":
            found.append(json.loads(fields["data"]))
            assert fields.get("event") == found[-1].get("type")
    return found
