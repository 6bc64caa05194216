"""A state survives an edit of its format's row that does not concern it."""

import json
from dataclasses import replace

import pytest

from tests.released.samples import MODEL
from tests.released.test_states import read
from tests.reply.formats.vectors import FAMILIES
from tests.reply.replies import add_up, encode, start, summary
from tokenlane import Tokenizer
from tokenlane.reply.formats.table import FORMATS
from tokenlane.stored import states as saved

NAMES = ["hermes", "qwen_xml", "glm", "dsml", "gemma_4", "gpt_oss", "kimi_k2"]


def edited(name):
    """The new marker has a low id, so it renumbers the stand-ins of all the others."""
    row = FORMATS[name]
    return replace(row, ignore=(*row.ignore, "<image>"), ends=(*row.ends, "<s>"))


def check_goes_on(tokenizer, name, state, sent, rest):
    stream = start(tokenizer, edited(name))
    saved.resume(stream._reader, state)
    deltas = [*sent, *stream.push(rest), *stream.finish("stop")]
    reply = FAMILIES[name].replies[0]
    assert summary(*add_up(deltas)) == (reply.content, reply.reasoning, list(reply.calls))


@pytest.mark.parametrize("name", NAMES)
def test_a_state_of_today(name):
    tokenizer = Tokenizer.load(MODEL)
    ids = encode(tokenizer, FAMILIES[name].replies[0].text)
    stream, sent = start(tokenizer, name), []
    for at, token_id in enumerate(ids):
        check_goes_on(tokenizer, name, saved.save(stream._reader), sent, ids[at:])
        sent += stream.push(token_id)


@pytest.mark.parametrize("name", NAMES)
def test_a_state_of_the_release(name):
    tokenizer, steps = Tokenizer.load(MODEL), read(f"37c3bcb/{name}")[1]
    for at, step in enumerate(steps):
        sent = [delta for earlier in steps[: at + 1] for delta in earlier["sent"]]
        rest = [token_id for later in steps[at + 1 :] for token_id in later["ids"]]
        assert "version" not in json.loads(step["state"]["stream"])
        check_goes_on(tokenizer, name, step["state"]["stream"], sent, rest)
