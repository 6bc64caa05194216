"""The shortcut for a history that was sent before, against reading the whole body."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.serving import serve
from tests.support import folder
from tokenlane.api.completions.bodies import ChatRequest
from tokenlane.server import histories

decode = msgspec.json.Decoder(ChatRequest).decode
ITEMS = st.sampled_from([{"role": "user", "content": "a"}, {"content": '"}, {'}, [1], 1, 12, "é"])
# Each gives a body for a list's JSON. In some, that JSON also stands where it is no history.
BODIES = [
    '{"messages": LIST}',
    '{"messages": LIST, "cache_salt": "s"}',
    '{"messages": LIST, "messages": [7]}',
    '{"messages": LIST, "n": 0}',
    '{"messages": LIST',
    '{"unknown1": LIST, "messages": LIST}',
    '{"unknown1": LIST, "messages": [7]}',
]


@pytest.fixture(autouse=True, scope="module")
def small_keys():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(histories, "KEY_BYTES", 2)
        yield


def outcome(read, body):
    try:
        request = read(body)
    except ValueError as error:
        return str(error)
    return list(map(bytes, request.messages)), msgspec.structs.replace(request, messages=[])


def chat(count, **fields):
    messages = [{"role": "user", "content": f"No. {number}"} for number in range(count)]
    return json.dumps({"messages": messages, **fields}).encode()


@settings(max_examples=300)
@given(st.lists(ITEMS, min_size=5, max_size=8), st.data())
def test_edited_and_forked_histories_read_as_they_do_whole(items, data):
    known = histories.Histories(2**20)
    separator = data.draw(st.sampled_from([",", ", ", " ,\n"]))
    for _ in range(6):
        dropped = data.draw(st.sampled_from([0, 0, 1, 4, 5]))
        items = items[: len(items) - dropped] + data.draw(st.lists(ITEMS, max_size=6))
        listed = json.dumps(items, separators=(separator, ":"), ensure_ascii=False)
        shape = data.draw(st.just(BODIES[0]) | st.sampled_from(BODIES))
        body = shape.replace("LIST", listed).encode()
        assert outcome(lambda body: known.read(body, decode), body) == outcome(decode, body)


@pytest.mark.parametrize(
    ("room", "fields", "is_shared"),
    [(2**20, {}, True), (2**20, {"cache_salt": "s"}, False), (100, {}, False)],
)
def test_a_history_is_kept_unless_it_is_salted_or_too_large(room, fields, is_shared):
    known = histories.Histories(room)
    first, second = (known.read(chat(count, **fields), decode) for count in (8, 10))
    assert (first.messages[3] is second.messages[3]) == is_shared


def test_long_turns_render_as_with_no_cache_in_every_protocol(smollm2):
    fields = {"chat/completions": "messages", "messages": "messages", "responses": "input"}
    # Much of each message is left out of the prompt, so that it fits SmolLM2's context.
    turns = [
        {"role": ("user", "assistant")[n % 2], "content": f"No. {n}", "x": "-" * 9000}
        for n in range(15)
    ]
    edited = [*turns[:8], turns[0], *turns[9:]]
    with serve(folder("smollm2"), "--segment-cache-mib", 0) as cold:
        for route, field in fields.items():
            for history in (turns[:11], turns[:13], turns, edited, turns[:9]):
                answers = [
                    server.post(f"/v1/{route}/render", json={field: history}).json()["token_ids"]
                    for server in (smollm2, cold)
                ]
                assert answers[0] == answers[1]
