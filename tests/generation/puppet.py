"""An engine that writes the text which a request hides in its `cache_salt`, and calls for it."""

import json

from tokenlane import InvalidInput, Step

PUPPET = __name__


class Puppet:
    """It ignores its grammar, as an engine that drops one does."""

    async def start(self, tokenizer):
        self.tokenizer = tokenizer

    async def generate(self, prompt, sampling):
        yield Step(self.ids(sampling), finish_reason="stop")

    async def close(self):
        pass

    def ids(self, sampling):
        return self.tokenizer.encode(f"{sampling.cache_salt}<|im_end|>")


class Obedient(Puppet):
    """It refuses a text that its grammar forbids."""

    async def generate(self, prompt, sampling):
        ids = self.ids(sampling)
        if not all(map(sampling.grammar.accept, ids)):
            raise InvalidInput("The grammar forbids it.", param="forbidden")
        yield Step(ids, finish_reason="stop")


def as_json(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def as_xml(name, arguments):
    texts = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in arguments.items()
    }
    pairs = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{pairs}</function>\n</tool_call>"


def tool(parameters, name="f"):
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters, "strict": True},
    }


def many_tools(count):
    kinds = [
        {"type": "string", "description": "A few words about it. " * 10},
        {"type": "integer", "minimum": 0},
        {"enum": ["low", "high"]},
        {"type": "array", "items": {"type": "string"}},
        {"type": "boolean"},
        {"type": "string", "maxLength": 100},
    ]
    return [
        tool({"properties": {f"p{at}_{n}": kinds[n % 6] for n in range(14)}}, f"tool_{at}")
        for at in range(count)
    ]


def inside_a_tool(schema):
    """The schema as that of the one argument, with its references to match."""
    moved = json.loads(json.dumps(schema).replace('"$ref": "#', '"$ref": "#/properties/v'))
    if isinstance(moved, dict):
        moved.pop("$schema", None)
    return tool({"type": "object", "properties": {"v": moved}, "required": ["v"]})
