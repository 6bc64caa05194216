"""What the tests of replies share."""

import functools
import json
import random

from tests.reply.formats.vectors import FAMILIES
from tests.support import load
from tokenlane import Prompt, Renderer, ReplyStream


def tool(name, **types):
    properties = {key: {"type": t} if isinstance(t, str) else t for key, t in types.items()}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("f", s="string", n="integer", a="array"), tool("g")]


def as_format(value):
    """The `ReplyFormat` that a name or a description stands for."""
    return Prompt.from_ids([], reply_format=value).reply_format


FORMATS = {name: as_format(name) for name in FAMILIES}


def template_holding(text):
    """A chat template that writes the tools and the first message, with a text in a comment."""
    return "{# " + text + " #}{{ tools | tojson }}{{ messages[0].content }}"


def format_detected_in(text):
    """The name of the format that a template gets if it holds this text, or None."""
    renderer = Renderer(load("tiny"), chat_template=template_holding(text))
    found = renderer.render([{"role": "user", "content": "Hi"}]).reply_format
    return found and found.name


@functools.cache
def with_marker_tokens():
    """SmolLM2, with one token for each marker that is one token in its own family."""
    markers = {
        *("<think>", "</think>", "<tool_call>", "</tool_call>", "｜DSML｜", '<|"|>', "<|channel>"),
        *("<|tool_call>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|channel|>", "<|message|>"),
        *("<|start|>", "<|end|>", "<|begin|>", "<|python_tag|>", "<｜tool▁sep｜>"),
        *("<|open|>", "<|close|>", "<|sep|>", "]<]minimax[>["),
    }
    markers |= {
        marker
        for reply_format in FORMATS.values()
        for marker in reply_format.markers
        if marker[0] + marker[-1] == "<>"
        and marker.count("<") == 1
        and not any(tag in marker for tag in ("function>", "parameter>", "invoke>"))
    }
    return load("smollm2").with_added_tokens(sorted(markers), special=False)


def encode(tok, text):
    return tok.encode(text, add_special_tokens=False)


def spelled(tok, text):
    """The ids of a text in which no token is a marker."""
    return [token_id for char in text for token_id in encode(tok, char)]


def start(tok, reply_format, prompt="", tools=TOOLS, **options):
    prompt = Prompt.from_ids(encode(tok, prompt), tools=tools, reply_format=reply_format)
    return ReplyStream(tok, prompt, **options)


def run(stream, chunks, reason="stop"):
    """Content, reasoning and calls, once the deltas are seen to add up to the message."""
    deltas = [delta for chunk in chunks for delta in stream.push(chunk)] + stream.finish(reason)
    message = stream.message
    assert add_up(deltas) == (
        message["content"] or "",
        message["reasoning"] or "",
        message["tool_calls"],
    )
    return summary(*add_up(deltas))


def add_up(deltas):
    """What an OpenAI client makes of deltas."""
    texts, calls = {"content": "", "reasoning": ""}, []
    for delta in json.loads(json.dumps(deltas, ensure_ascii=False).encode()):
        for kind in texts:
            texts[kind] += delta.get(kind) or ""
        for part in delta.get("tool_calls") or ():
            if (index := part.pop("index")) == len(calls):
                calls.append(part)
            else:
                calls[index]["function"]["arguments"] += part["function"]["arguments"]
    return texts["content"], texts["reasoning"], calls


def summary(content, reasoning, calls):
    return content, reasoning, [(c["function"]["name"], c["function"]["arguments"]) for c in calls]


def random_chunks(ids, seed):
    sizes, at = random.Random(seed), 0
    while at < len(ids):
        yield ids[at : (at := at + sizes.randint(0, 7))]
