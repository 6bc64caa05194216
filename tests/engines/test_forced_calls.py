import json

import pytest

from tests.support import load
from tokenlane import Prompt, ReplyStream
from tokenlane.formats.table import FORMATS
from tokenlane.service.structured import with_calls

TOOLS = [{"type": "function", "function": {"name": "find"}}]


@pytest.mark.parametrize("reasons", [False, True])
@pytest.mark.parametrize("name", [None, *FORMATS])
def test_the_forced_list_is_read_as_calls_in_every_format(name, reasons):
    tok, given = load("smollm2"), Prompt.from_ids([1], tools=TOOLS, reply_format=name)
    prompt, _ = with_calls(given, None, required=True, single=False)
    markers = reasons and prompt.reply_format.reasoning_markers
    calls = json.dumps([{"name": "find", "arguments": {"n": n}} for n in range(2)])
    reply = ReplyStream(tok, prompt)
    reply.push([*tok.encode(("Hm.".join(markers) + "\n\n" if markers else "") + calls), 2])
    message = reply.message
    assert [call["function"]["arguments"] for call in message["tool_calls"]] == [
        '{"n": 0}',
        '{"n": 1}',
    ]
    assert (message["content"], message["reasoning"]) == (None, "Hm." if markers else None)
