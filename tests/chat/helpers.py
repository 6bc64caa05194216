import functools

from tests.support import data, load
from tokenlane import Renderer

TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Looks a word up.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "The word."}},
            "required": ["word"],
        },
    },
}
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(arguments='{"word": "owl"}', call_id="abcdef123", name="look_up", **fields):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call], **fields}


def result(content="A bird.", call_id="abcdef123"):
    return says("tool", content, tool_call_id=call_id)


@functools.cache
def renderer(model):
    return Renderer(load(model))


@functools.cache
def with_template(name, model="smollm2"):
    """A renderer for one of the test data's templates."""
    return Renderer(load(model), chat_template=data("templates", f"{name}.jinja").read_text())


def run_template(source, messages=None, **variables):
    """The text that a template writes, with no guard of control tokens between."""
    chosen = Renderer(load("tiny"), chat_template=source)
    messages = messages or [says("user", "Hi")]
    return chosen.render(messages, template_kwargs=variables, trust_control_tokens=True).text
