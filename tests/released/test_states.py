"""A `stream_state` of any release goes on as if its stream had never been broken.

Each file of a release's `states/` has a line with the request and the model's text. Each further
line has the next ids, what the release sent for them, and the state that it gave.
"""

import json

import pytest

from tests.released.samples import HERE, MODEL, RELEASES, declaring_model, derender, said
from tests.reply.formats.vectors import FAMILIES
from tests.reply.replies import add_up, summary
from tests.serving import serve

CASES = sorted(f"{path.parts[-3]}/{path.stem}" for path in HERE.glob("*/states/*"))
# The most that one chunk may hold.
CHOICES = 128


@pytest.fixture(scope="module")
def server():
    with serve(MODEL) as server:
        yield server


def read(case):
    release, name = case.split("/")
    lines = (HERE / release / "states" / f"{name}.jsonl").read_text().splitlines()
    head, *steps = map(json.loads, lines)
    return head, steps


def outcome(deltas):
    reasons = [delta["finish_reason"] for delta in deltas if "finish_reason" in delta]
    return *summary(*add_up(deltas)), reasons


def check_each_state(server, case):
    """Each state is one choice of a request, and is sent all the ids that follow it."""
    head, steps = read(case)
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


@pytest.mark.parametrize("case", [c for c in CASES if not c.endswith(("declared", "minimax_m3"))])
def test_a_state_resumes(server, case):
    check_each_state(server, case)


@pytest.mark.parametrize("name", ["required", "required_as_list", "required_in_brackets"])
def test_a_forced_reply_goes_on_one_id_at_a_time_in_the_form_that_it_has(server, name):
    """That release read such a reply in either form, so its early states do not tell which."""
    head, steps = read(f"5f5dd08/{name}")
    state = {"version": head["version"], "choices": {0: steps[0]["state"]}}
    deltas = list(steps[0]["sent"])
    for token_id in (token_id for step in steps[1:] for token_id in step["ids"]):
        answer = derender(server, head["route"], head["request"], {0: [token_id]}, state)
        state = answer["stream_state"]
        deltas.append(said(answer["chunk"]["choices"][0]))
    assert outcome(deltas) == outcome([delta for step in steps for delta in step["sent"]])
    assert outcome(deltas)[-1] == ["tool_calls"]


def test_a_state_inside_nested_elements_resumes():
    with serve(MODEL, "--reply-format", "minimax_m3") as server:
        check_each_state(server, "5f5dd08/minimax_m3")


def test_a_state_in_a_models_own_format_resumes(tmp_path):
    with serve(declaring_model(tmp_path)) as server:
        for release in RELEASES:
            check_each_state(server, f"{release}/declared")


def test_the_recorded_streams_were_read_in_their_formats():
    cases = [case for case in CASES if case.split("/")[1] in FAMILIES]
    assert len(cases) == 26 + 7
    for case in cases:
        reply = FAMILIES[case.split("/")[1]].replies[0]
        sent = [delta for step in read(case)[1] for delta in step["sent"]]
        assert outcome(sent)[:3] == (reply.content, reply.reasoning, list(reply.calls)), case
