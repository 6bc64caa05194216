"""The inside names that several tests need, for what cannot be seen through a public one.

Tests take them from here, so that a move in the source changes only this file.
"""

import json
from unittest import mock

from tokenlane.chat.encoding import segments
from tokenlane.chat.learning import choose
from tokenlane.chat.messages import conversation
from tokenlane.chat.renderer import chat_format_of, control_ids, store_of
from tokenlane.chat.templates import budget
from tokenlane.engines.engine import Sink
from tokenlane.engines.table import make_engine
from tokenlane.grammar.calls.call_grammar import schema_as_gbnf
from tokenlane.grammar.calls.lark_pattern import as_pattern
from tokenlane.grammar.calls.tree import Inexpressible
from tokenlane.server.outlet import OUTLET
from tokenlane.stored import states
from tokenlane.tokenizer.tokenizer import core_of

__all__ = [
    "OUTLET",
    "Inexpressible",
    "Sink",
    "as_pattern",
    "control_ids",
    "conversation",
    "core_of",
    "schema_as_gbnf",
    "store_of",
]


def added_tokens(tokenizer):
    return list(core_of(tokenizer).added_ids)


def record_encoded_texts(monkeypatch, tokenizer):
    """A list to which each text is added that reaches the tokenizer's backend from now on."""
    backend = core_of(tokenizer).backend
    encode = backend.encode
    texts = []

    def recording(text, *options):
        texts.append(text)
        return encode(text, *options)

    monkeypatch.setattr(backend, "encode", recording)
    return texts


def chat_format(renderer):
    """The compiled template, with its `traits` and its `control_tokens`."""
    return chat_format_of(renderer, None, has_tools=True)


def hide_known_formats(monkeypatch):
    """A renderer that is made from now on can only derive its format."""
    monkeypatch.setattr(choose, "_rows_for", lambda source, samples: [])


def record_template_runs(monkeypatch, renderer):
    """A list to which the variables are added of each run of the template from now on."""
    template = chat_format(renderer)._template
    pieces = template.pieces
    runs = []

    def recording(variables, cache):
        runs.append(variables)
        return pieces(variables, cache)

    monkeypatch.setattr(template, "pieces", recording)
    return runs


def json_messages(messages, dumps=json.dumps):
    """The messages in the form in which the server gives them to a renderer."""
    return conversation.JsonMessages(dumps(message).encode() for message in messages)


def json_tools(tools, dumps=json.dumps):
    return conversation.JsonTools(dumps(tools).encode())


def cache_short_segments(monkeypatch):
    monkeypatch.setattr(segments, "_SHORT_CHARS", 0)


def cache_messages_from(monkeypatch, size):
    monkeypatch.setattr(conversation, "_WORTH_REMEMBERING", size)


def limit_template_time(monkeypatch, seconds):
    monkeypatch.setattr(budget, "BASE_SECONDS", seconds)


def engine_named(name, url=None, api_key=None):
    """The `Engine` that `--engine`, `--engine-url` and `--engine-api-key` give."""
    return make_engine(name, url, api_key, "model", None)


def save(stream):
    """A `ReplyStream`'s state, as the derender routes give it to a client."""
    return states.save(stream._reader)


def resume(stream, state):
    states.resume(stream._reader, state)
    stream.finish_reason = stream._reader.finish_reason


def parts_of_serve(*line):
    """What `tokenlane serve` would serve for a line: its `renderer`, `settings` and `http`."""
    from tests.cli.command import call

    with mock.patch("tokenlane.server.supervisor.serve") as serve:
        done = call("serve", *line)
    assert done.returncode == 0, done.stderr.decode()
    return serve.call_args.args[0]
