"""A `stream_state` of release 37c3bcb goes on as if its stream had never been broken.

Each file of `states/` has a line with the request and the model's text. Each further line has the
next ids, what the release sent for them, and the state that it gave.
"""

import json

import pytest

from tests.formats.vectors import FAMILIES
from tests.released.samples import HERE, MODEL, declaring_model, derender, said
from tests.reply.replies import add_up, summary
from tests.serving import serve

CASES = sorted(path.stem for path in (HERE / "states").iterdir())
# The most that one chunk may hold.
CHOICES = 128


@pytest.fixture(scope="module")
def server():
    with serve(MODEL) as server:
        yield server


def read(name):
    head, *steps = map(json.loads, (HERE / "states" / f"{name}.jsonl").read_text().splitlines())
    return head, steps


def outcome(deltas):
    reasons = [delta["finish_reason"] for delta in deltas if "finish_reason" in delta]
    return *summary(*add_up(deltas)), reasons


def check_each_state(server, name):
    """Each state is one choice of a request, and is sent all the ids that follow it."""
    head, steps = read(name)
    unbroken = outcome([delta for step in steps for delta in step["sent"]])
    assert len(steps) >= 3
    assert unbroken[-1], "The recorded stream has no end."
    for first in range(0, len(steps), CHOICES):
        places = range(first, min(first + CHOICES, len(steps)))
        states = {at - first: steps[at]["state"] for at in places}
        rests = {at - first: [i for step in steps[at + 1 :] for i in step["ids"]] for at in places}
        state = {"version": head["version"], "choices": states}
        answer = derender(server, head["route"], head["request"], rests, state)
        for at, choice in zip(places, answer["chunk"]["choices"], strict=True):
            before = [delta for step in steps[: at + 1] for delta in step["sent"]]
            assert outcome([*before, said(choice)]) == unbroken, steps[at]["state"]


@pytest.mark.parametrize("name", [name for name in CASES if name != "declared"])
def test_a_state_resumes(server, name):
    check_each_state(server, name)


def test_a_state_in_a_models_own_format_resumes(tmp_path):
    with serve(declaring_model(tmp_path)) as server:
        check_each_state(server, "declared")


def test_the_recorded_streams_were_read_in_their_formats():
    names = [name for name in CASES if name in FAMILIES]
    assert len(names) == 26
    for name in names:
        reply = FAMILIES[name].replies[0]
        sent = [delta for step in read(name)[1] for delta in step["sent"]]
        assert outcome(sent)[:3] == (reply.content, reply.reasoning, list(reply.calls)), name
