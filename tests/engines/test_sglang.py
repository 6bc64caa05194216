"""`--engine sglang`, against a stand-in. tests/peers/test_sglang.py uses SGLang's own code."""

import json

import openai
import pytest

from tests.engines.replay import ReplayEngine
from tests.engines.serving import Front, eventually
from tests.engines.test_remote import generate, ids_of
from tests.serving import serve
from tests.support import folder, load
from tokenlane import EngineError, InvalidInput, Prompt
from tokenlane.engines.sglang import SglangEngine

STOP = {"type": "stop", "matched": 2}


def sglang_events(chunks, *, is_cumulative=True, finish=STOP, **meta):
    """Each id's logprob is minus the id, and the best other token is 9."""
    sent, parts = [], []
    for number, chunk in enumerate(chunks, 1):
        sent = sent + chunk
        ids = sent if is_cumulative else chunk
        info = {
            "completion_tokens": len(sent),
            "finish_reason": finish if number == len(chunks) else None,
            "output_token_logprobs": [[-token_id, token_id, None] for token_id in ids],
            "output_top_logprobs": [[[-0.5, 9, None]] for _ in ids],
        }
        event = {"text": "", "output_ids": ids, "meta_info": info | meta}
        parts.append(b"data: %b\n\n" % json.dumps(event).encode())
    return parts


@pytest.fixture(scope="module")
def front():
    with (
        ReplayEngine(load("smollm2")) as engine,
        serve(folder("smollm2"), "--engine", "sglang", "--engine-url", engine.url) as server,
    ):
        yield Front(server, engine)


@pytest.mark.parametrize("is_cumulative", [True, False])
@pytest.mark.parametrize("chunks", [[[5], [5], [5, 6], [2]], [[5, 6, 7], [], [2]], [[5, 2]]])
def test_both_stream_modes_give_each_id_once(replay, chunks, is_cumulative):
    replay.script = lambda body: sglang_events(chunks, is_cumulative=is_cumulative)
    steps = generate(SglangEngine, replay, logprobs=1)
    ids = [token_id for chunk in chunks for token_id in chunk]
    assert ids_of(steps) == ids
    scores = [row for step in steps for row in step.logprobs]
    assert scores == [[(token_id, -token_id), (9, -0.5)] for token_id in ids]
    assert steps[-1].finish_reason == "stop"


def test_a_prompts_scores_start_at_its_second_id(replay):
    own = [[None, 1, None], [-2.0, 7, None]]
    replay.script = lambda body: sglang_events([[2]], input_token_logprobs=own)
    [step] = generate(SglangEngine, replay, Prompt.from_ids([1, 7]), prompt_logprobs=0)
    assert step.prompt_logprobs == [[(7, -2.0)]]
    assert replay.bodies[0]["logprob_start_len"] == 0


@pytest.mark.parametrize(("status", "kind"), [(400, InvalidInput), (None, EngineError)])
def test_an_abort_by_the_engine_is_an_error(replay, status, kind):
    finish = {"type": "abort", "message": "No room", "status_code": status}
    replay.script = lambda body: sglang_events([[]], finish=finish)
    with pytest.raises(kind, match="No room"):
        generate(SglangEngine, replay)


def test_a_chat_has_its_text_and_its_cached_tokens(front):
    ids = load("smollm2").encode("你好 Paris")
    front.engine.script = lambda body: sglang_events([*([i] for i in ids), [2]], cached_tokens=3)
    reply = front.chat()
    assert reply.choices[0].message.content == "你好 Paris"
    assert reply.usage.prompt_tokens_details.cached_tokens == 3


def test_leaving_aborts_the_request_by_its_id(front):
    unfinished = [*sglang_events([[504]], finish=None), 30.0]
    front.engine.script = lambda body: unfinished if "input_ids" in body else [b""]
    front.engine.bodies.clear()
    with front.chat(stream=True) as stream:
        next(stream)
    eventually(lambda: len(front.engine.bodies) == 2)
    request, abort = front.engine.bodies
    assert abort == {"rid": request["rid"]}
    front.settles()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"allowed_token_ids": [1]}, "allowed_token_ids"),
        ({"priority": 1}, "priority"),
        ({"structured_outputs": {"grammar": 'start: "a"'}}, "Lark"),
    ],
)
def test_what_it_cannot_honour_is_named(front, options, named):
    with pytest.raises(openai.BadRequestError, match=named):
        front.chat(**options)


def test_the_context_is_the_longest_prompt_that_it_takes(replay):
    replay.pages["/server_info"] = {"max_req_input_len": 8186}
    flags = ("--engine", "sglang", "--engine-url", replay.url)
    with serve(folder("smollm2"), *flags) as server:
        assert server.get("/v1/models").json()["data"][0]["max_model_len"] == 8186
