"""Anthropic's published schema requires its nullable fields too, which the Python types do not."""

import pydantic
import pytest

from tests.api import agent
from tests.api.agent import ASK, MESSAGES_TOOL
from tests.engines.replay import event

# The schema lets only these be left out.
OPTIONAL = {"toolset_name", "incomplete_content", "input_transformations", "replayed", "incomplete"}
BODY = {"messages": [ASK], "tools": [MESSAGES_TOOL], "max_tokens": 99}


def missing(value):
    if isinstance(value, list):
        return [name for item in value for name in missing(item)]
    if not isinstance(value, pydantic.BaseModel):
        return []
    names = type(value).model_fields.keys()
    own = sorted(names - value.model_fields_set - OPTIONAL)
    return own + missing([getattr(value, name) for name in names])


def check(kind, data):
    assert missing(pydantic.TypeAdapter(kind).validate_python(data)) == [], data


@pytest.mark.parametrize("is_beta", [False, True])
def test_a_message_has_every_field_whole_and_streamed(front, anthropic, is_beta):
    types = anthropic.types
    agent.play(front.engine)
    whole = front.server.post("/v1/messages", json=BODY).json()
    assert [block["type"] for block in whole["content"]] == ["thinking", "text", "tool_use"]
    check(types.beta.BetaMessage if is_beta else types.Message, whole)
    kind = types.beta.BetaRawMessageStreamEvent if is_beta else types.RawMessageStreamEvent
    for data in agent.sent_events(front.server.post("/v1/messages", json=BODY | {"stream": True})):
        if data["type"] != "ping":
            check(kind, data)


def test_a_count_has_every_field(front, anthropic):
    count = front.anthropic_client.beta.messages.count_tokens(model="m", messages=[ASK])
    check(anthropic.types.beta.BetaMessageTokensCount, count.to_dict())


def test_an_error_has_every_field_whole_and_streamed(front, anthropic):
    front.engine.script = lambda body: [event([785]), None]
    errors = [
        front.server.post("/v1/messages", json=BODY | more).json()
        for more in ({}, {"model": "x"}, {"messages": 1})
    ]
    errors.append(
        agent.sent_events(front.server.post("/v1/messages", json=BODY | {"stream": True}))[-1]
    )
    for error in errors:
        check(anthropic.types.ErrorResponse, error)
