"""Sends each field of a vendor's request type to a real server, and sees what becomes of it.

A field is honoured only if it changes what the engine is sent or what the model's answer holds, so
it is not enough to declare it or to repeat it. It is refused if a 400 names it, and null passes.
Otherwise the server's reference must list it as having no effect.
"""

import json
import re
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from tests.api import agent
from tests.api.vendor_types import NO_DEFAULT, SCHEMAS, WORDS, fields_of, paths_of, smallest
from tests.engines.replay import event
from tests.engines.serving import replayed
from tests.serving import ROOT
from tests.support import folder, load
from tokenlane.api.ignored import CONTENT_HEADER, FIELDS_HEADER, TOOLS_HEADER

ASK = {"role": "user", "content": "Hi"}
_FUNCTIONS = [{"name": word, "parameters": SCHEMAS[0]} for word in WORDS]
_BODIES = {
    "/v1/chat/completions": {
        "messages": [ASK],
        "tools": [{"type": "function", "function": function} for function in _FUNCTIONS],
    },
    "/v1/completions": {"prompt": "One two three", "max_tokens": 99},
    "/v1/responses": {
        "input": [ASK],
        "tools": [{"type": "function", **function} for function in _FUNCTIONS],
    },
    "/v1/messages": {
        "messages": [ASK],
        "tools": [{"name": word, "input_schema": SCHEMAS[0]} for word in WORDS],
        "max_tokens": 99,
    },
    "/v1/embeddings": {"input": "One two three"},
}
_REPLY = agent.thinks("Hm.") + "An owl<|vision_pad|>.\n" + agent.call("owl") + agent.call("lark")
# Other models' templates write these, and Qwen3's does not.
_MORE_TEMPLATE = """{% for m in messages %}{{ m.name }}{{ m.tool_call_id }}
{{- m.reasoning if not loop.last }}
{%- for call in m.tool_calls or [] %}{{ call.id }}{% endfor %}{% endfor %}"""
_RANDOM = re.compile(r'[_-][0-9a-f]{16,24}(?![0-9a-f])|call_\w+"|"created":\d+')
_REFUSAL = re.compile(r"not supported|not served|is refused|template lacks|retired|enforced")
# A kind of object is refused by its type, or in these words.
_KINDS = {
    "input": "got `object`",
    "item_reference": "stored item",
    "messages": 'needs a "role"',
}

# These have a line for each of their fields, or hold tools. `test_every_kind.py` judges them.
_JUDGED_WHOLE = re.compile(
    r"\w+_tool_result|search_result|browser_state|tool_addition|tool_removal|additional_tools"
    r"|(shell|local_shell|apply_patch|tool_search)_(call|call_output|output)|configuration_update"
)
_HEADERS = (FIELDS_HEADER, TOOLS_HEADER, CONTENT_HEADER)

_THOUGHT = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
_REASONING = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
_LONG = [{"role": "user", "content": "a " * 9000}, {"role": "assistant", "content": "Yes."}, ASK]
# The fields that a field needs beside it, if it is to have an effect. Any one set will do.
_BESIDE = {
    "context_management": [{"messages": [ASK, {"role": "assistant", "content": _THOUGHT}] * 3}],
    "continue_final_message": [{"messages": [ASK, {"role": "assistant", "content": "It"}]}],
    "continuous_usage_stats": [{"include_usage": True}],
    "ebnf": [{"tools": None}],
    "encrypted_content": [{"content": None}],
    "endianness": [{"encoding_format": "base64"}],
    "include_stop_str_in_output": [{"stop": "owl"}],
    "json_schema": [{}, {"type": "json_schema"}],
    "name": [{}, {"tool_name": None}],
    "reasoning": [{}, {"input": [ASK, _REASONING, ASK]}],
    "refusal": [{"content": None}],
    "regex": [{"tools": None}],
    "signature": [{"thinking": ""}],
    "stream_options": [{"stream": True}],
    "strict": [{}, {"schema": {"type": "array", "uniqueItems": True}}],
    "structured_outputs": [{"tools": None}],
    "summary": [{"content": None}],
    "tool_calls": [{"role": "assistant"}],
    "top_logprobs": [{}, {"logprobs": True}],
    "truncation": [{"input": _LONG}],
    "truncation_side": [{"truncate_prompt_tokens": 2}],
}
_HISTORIES = [lambda item: [ASK, item], lambda item: [ASK, item, ASK]]
_AMONG = {"messages.": _HISTORIES, "input.": _HISTORIES}


@contextmanager
def accounted_front(files):
    """Qwen3 with a BOS and a fuller template, so that each field that can have an effect does."""
    config = (folder("qwen3") / "tokenizer_config.json").read_text()
    template = _MORE_TEMPLATE + json.loads(config)["chat_template"]
    tokenizer = json.loads((folder("qwen3") / "tokenizer.json").read_bytes())
    bos = "<|endoftext|>"
    text = {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": bos, "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {bos: {"id": bos, "ids": load("qwen3").encode(bos), "tokens": [bos]}},
    }
    (files / "tokenizer.json").write_text(json.dumps(tokenizer))
    (files / "tokenizer_config.json").write_text(config)
    with replayed("qwen3", "--chat-template", template, files=files) as front:
        front.engine.script = _reply
        yield front


def listed_as_having_no_effect(path):
    page = (ROOT / "docs/clients.md").read_text()
    table = page.partition("### Fields with no effect")[2].partition("\n#")[0]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("|")]
    cells = [cell for cell in cells if "In embeddings" not in cell or "embeddings" in path]
    return set(re.findall(r"`(.+?)`", "".join(cells)))


class Outcome(NamedTuple):
    # The message of a refusal, or else what the engine was sent and what the model answered.
    error: str = ""
    effect: str = ""
    ignored_fields: str = ""
    ignored_tools: str = ""
    ignored_content: str = ""


class Accountant:
    """`seeing` is a server whose model takes images, for the requests that have one.

    `known` has the paths of inner fields that another test judges.
    """

    def __init__(self, front, seeing, path, counting_path=None, known=frozenset()):
        self.front, self.seeing = front, seeing
        self.path, self.counting_path = path, counting_path
        self.listed = listed_as_having_no_effect(path)
        self.known = known
        self.faults = {}
        self._outcomes = {}
        self._seen = set()

    def check(self, kind):
        self._object(kind, "", "", _BODIES[self.path], [lambda body: body])
        assert not self.faults, "\n".join(f"{key}: {fault}" for key, fault in self.faults.items())

    def _object(self, kind, path, label, given, places):
        """Each of `places` puts an object of this class into a body."""
        for field in fields_of(kind):
            # `test_agent_tools.py` shows how the third divides a stream.
            if path and field.name in ("type", "role", "eager_input_streaming"):
                continue
            settings = [
                (place, given | more) for place in places for more in _BESIDE.get(field.name, [{}])
            ]
            fault = self._field(field, path, label, settings)
            if fault and not (path and path + field.name in self.known):
                self.faults[f"{path}{field.name} of {kind.__name__}"] = fault

    def _field(self, field, path, label, settings):
        """What is wrong with a field, if anything. A setting is a place and the object for it."""
        name = field.name
        puts = [partial(_with_field, place, given, name) for place, given in settings]
        values = field.samples()
        values += [[smallest(k)] if in_list else smallest(k) for k, in_list in field.classes()]
        outcomes = [self._ask(put(value)) for put in puts for value in values]
        errors = [outcome.error for outcome in outcomes]
        if any(path + name in outcome.ignored_fields.split(", ") for outcome in outcomes):
            return "The server does not know it."
        if field.default is not NO_DEFAULT and not path and name != "model":
            error = self._ask(puts[0](field.default)).error
            if _refuses(error, name):
                return f"Its default is refused: {error}"
        if all(outcome.ignored_content or outcome.error for outcome in outcomes) and not all(
            errors
        ):
            return None
        if any(_refuses(error, path + name) for error in errors):
            if not field.is_required and _refuses(self._ask(puts[0](None)).error, name):
                return "Null is refused too."
            if not field.classes():
                return None
        if path and field.is_required and len(values) == 1 and not field.classes():
            return None  # It can have only one value.
        if {label + name, f"*.{name}" if label else name} & self.listed and not all(errors):
            return None
        for kind, in_list in field.classes():
            self._inner(kind, f"{path}{name}.", puts, in_list)
        if field.classes():
            return None
        for (place, given), put in zip(settings, puts, strict=True):
            if {self._ask(put(v)).effect for v in values} - {"", self._ask(place(given)).effect}:
                return None
        return f"It has no effect, and {label}{name} is not listed. {errors[0]}"

    def _inner(self, kind, path, puts, in_list):
        if kind in self._seen or (self.known and paths_of(kind, path) <= self.known):
            return
        given = smallest(kind)
        tag = given.get("role") or given.get("type") or path.split(".")[-2]
        if _JUDGED_WHOLE.fullmatch(str(given.get("type"))):
            return
        wraps = _AMONG.get(path, [lambda item: [item]]) if in_list else [lambda item: item]
        places = [partial(_nested, put, wrap) for put in puts for wrap in wraps]
        outcomes = [self._ask(place(given)) for place in places]
        if any(outcome.ignored_tools for outcome in outcomes):
            return
        working = [
            place
            for place, each in zip(places, outcomes, strict=True)
            if not (each.error or each.ignored_content)
        ]
        if working:
            self._seen.add(kind)
            self._object(kind, path, f"{tag}.", given, working)
            return
        if any(outcome.ignored_content for outcome in outcomes):
            return
        error = outcomes[-1].error
        names = [*map(repr, (tag, given.get("type"))), f"a {tag} block", _KINDS.get(tag)]
        if not (_REFUSAL.search(error) or any(name in error for name in filter(None, names))):
            self.faults[f"{path} {kind.__name__}"] = f"No refusal names it: {error}"

    def _ask(self, body):
        key = json.dumps(body)
        if key not in self._outcomes:
            self._outcomes[key] = self._send(body)
        return self._outcomes[key]

    def _send(self, body):
        engine = self.front.engine
        engine.bodies.clear()
        response = self.front.server.post(self.path, json=body)
        if "lacks images" in response.text or response.headers.get(CONTENT_HEADER) == "image":
            engine.bodies.clear()
            body = body | {"tools": None}
            response = self.seeing.post(f"{self.path}/render", json=body)
        assert response.status_code != 500, body
        headers = [response.headers.get(name, "") for name in _HEADERS]
        if response.is_client_error:
            return Outcome(response.json()["error"]["message"], "", *headers)
        if self.counting_path and engine.bodies:
            counted = self.front.server.post(self.counting_path, json=body).json()
            assert counted["input_tokens"] == len(engine.bodies[0]["prompt"]), body
        effect = json.dumps(engine.bodies) + _RANDOM.sub("", _answer(response))
        return Outcome("", effect, *headers)


def _with_field(place, given, name, value):
    return place(given | {name: value})


def _nested(put, wrap, item):
    return put(wrap(item))


def _refuses(error, path):
    """Whether an error refuses a field by its name, or the object that has it."""
    *outer, name = path.split(".")
    if outer and f"{outer[-1]} is not supported" in error:
        return True
    return bool(_REFUSAL.search(error) and re.search(rf"\b{name}\b", error))


def _reply(body):
    if "input" in body:
        data = [{"index": at, "embedding": [3, 4, 5]} for at in range(len(body["input"]))]
        return [json.dumps({"data": data}).encode()]
    return [event(load("qwen3").encode(_REPLY + "<|im_end|>"), "stop")]


def _answer(response):
    """Responses repeats much of its request, which shows nothing."""
    if not response.url.path.endswith("/responses") or not response.is_success:
        return response.text
    if "event-stream" in response.headers["content-type"]:
        return "A stream."
    return json.dumps([response.json().get(key) for key in ("id", "output", "token_ids")])
