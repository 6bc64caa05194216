import json

import pytest

from tests.support import load
from tokenlane import Prompt
from tokenlane.reply.detokenizer import Stops
from tokenlane.reply.events import Transcript, message_of
from tokenlane.reply.formats.format import as_json_list
from tokenlane.reply.formats.table import FORMATS
from tokenlane.reply.reader import ReplyReader, ReplyRules
from tokenlane.tokenizer.tokenizer import core_of

TOOLS = [{"type": "function", "function": {"name": "find"}}]


@pytest.mark.parametrize("reasons", [False, True])
@pytest.mark.parametrize("name", [None, *FORMATS])
def test_the_forced_list_is_read_as_calls_in_every_format(name, reasons):
    tok, prompt = load("smollm2"), Prompt.from_ids([1], tools=TOOLS, reply_format=name)
    markers = reasons and name and prompt.reply_format.reasoning_markers
    calls = json.dumps([{"name": "find", "arguments": {"n": n}} for n in range(2)])
    listed = Prompt.from_ids([1], tools=TOOLS, reply_format=as_json_list(prompt.reply_format))
    reader = ReplyReader(core_of(tok), listed, Stops(), ReplyRules())
    ids = [*tok.encode(("Hm.".join(markers) + "\n\n" if markers else "") + calls), 2]
    message = message_of(Transcript(reader.read(ids)))
    assert [call["function"]["arguments"] for call in message["tool_calls"]] == [
        '{"n": 0}',
        '{"n": 1}',
    ]
    assert (message["content"], message["reasoning"]) == (None, "Hm." if markers else None)
