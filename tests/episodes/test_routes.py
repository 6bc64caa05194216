"""Episodes over HTTP, with the vendors' own clients."""

import itertools
import json
import time

import httpx
import openai
import pytest

from tests.api import agent
from tests.engines.replay import event, events
from tests.engines.serving import QUESTION, eventually, replayed
from tests.serving import serve
from tests.support import folder, load

CALL = '<tool_call>\n{"name":"weather","arguments":{"city":"\\u004fslo"}}\n</tool_call>'
TURNS = [agent.thinks("First Oslo.") + "Let me look.\n" + CALL, agent.thinks("Again.") + CALL]
TURNS.append(agent.ANSWER)
NUMBERS = itertools.count()


def opened(front, **options):
    path = f"/episodes/e{next(NUMBERS)}"
    assert front.server.put(path, json=options).status_code == 200
    return path


def sequences(front, path):
    return front.server.get(path).json()["sequences"]


def scored(ids, **last):
    """vLLM's events, in which an id's logprob is a thousandth of the id."""
    parts = []
    for token_id in ids:
        scores = {"token_logprobs": [-token_id / 1000], "top_logprobs": [None]}
        is_last = len(parts) == len(ids) - 1
        more = {"finish_reason": "stop", **last} if is_last else {}
        parts.append(event([token_id], logprobs=scores, **more))
    return parts


def play(engine):
    """The ids of each turn. The engine gives them in order."""
    replies = [load("qwen3").encode(f"{turn}<|im_end|>") for turn in TURNS]
    engine.script = lambda body: scored(replies[len(engine.bodies) - 1])
    return replies


def by_chat(url, is_stream):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    messages = [agent.ASK]
    for _ in TURNS:
        fields = {"model": "m", "messages": messages, "tools": [agent.CHAT_TOOL]}
        if is_stream:
            chunks = client.chat.completions.create(**fields, stream=True)
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in chunks:
                assert chunk.choices[0].logprobs is None
                state.handle_chunk(chunk)
            choice = state.current_completion_snapshot.choices[0]
        else:
            choice = client.chat.completions.create(**fields).choices[0]
        assert choice.logprobs is None
        message = choice.message.model_dump(include={"role", "content", "tool_calls"})
        messages.append(message)
        for call in message["tool_calls"] or ():
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Cold."})


def by_responses(url, is_stream):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    items = [agent.ASK]
    for _ in TURNS:
        fields = {"model": "m", "input": items, "tools": [agent.RESPONSES_TOOL]}
        count = client.responses.input_tokens.count(**fields).input_tokens
        response = client.responses.create(**fields, stream=is_stream)
        if is_stream:
            response = list(response)[-1].response
        assert response.usage.input_tokens == count
        items += [item.model_dump(exclude_none=True) for item in response.output]
        for call in (item for item in response.output if item.type == "function_call"):
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": "Cold"}
            )


def by_messages(url, is_stream):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("m").id]
    messages = [agent.ASK]
    for _ in TURNS:
        fields = {"model": "m", "messages": messages, "tools": [agent.MESSAGES_TOOL]}
        count = client.messages.count_tokens(**fields).input_tokens
        if is_stream:
            with client.messages.stream(**fields, max_tokens=200) as stream:
                message = stream.get_final_message()
        else:
            message = client.messages.create(**fields, max_tokens=200)
        assert message.usage.input_tokens == count
        calls = [block for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Cold."} for c in calls]
        messages.append({"role": "assistant", "content": message.content})
        messages.append({"role": "user", "content": results})


@pytest.mark.parametrize("is_stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize("talk", [by_chat, by_responses, by_messages])
def test_an_agents_loop_is_one_sequence_of_the_sampled_ids(qwen3_front, talk, is_stream):
    path = opened(qwen3_front)
    replies = play(qwen3_front.engine)
    talk(str(qwen3_front.server.base_url.join(path)), is_stream)
    [sequence] = sequences(qwen3_front, path)
    ids = sequence["token_ids"]
    turns = sequence["turns"]
    prompts = [body["prompt"] for body in qwen3_front.engine.bodies]
    assert [ids[: turn["start"]] for turn in turns] == prompts
    assert [ids[turn["start"] : turn["end"]] for turn in turns] == replies
    assert [turn["finish_reason"] for turn in turns] == ["tool_calls", "tool_calls", "stop"]
    assert sum(sequence["mask"]) == sum(map(len, replies))
    pairs = zip(ids, sequence["mask"], strict=True)
    assert sequence["logprobs"] == [-i / 1000 if mask else None for i, mask in pairs]
    assert sequence["fork"] is None


def test_the_plain_routes_ask_the_engine_for_nothing_more(qwen3_front):
    qwen3_front.engine.says("Hi")
    path = opened(qwen3_front)
    for base in ("", path):
        qwen3_front.server.post(f"{base}/v1/chat/completions", json={"messages": QUESTION})
    plain, inside = qwen3_front.engine.bodies
    assert "return_weight_versions" not in plain
    assert plain["logprobs"] is None
    assert inside == plain | {"logprobs": 0, "return_weight_versions": True}


def test_a_reply_whose_client_leaves_is_kept_under_its_request_id(qwen3_front):
    path = opened(qwen3_front)
    qwen3_front.engine.script = lambda body: [event([64]), event([65]), 60.0]
    request = {"json": {"messages": QUESTION, "stream": True}, "headers": {"x-request-id": "r1"}}
    with qwen3_front.server.stream("POST", f"{path}/v1/chat/completions", **request) as answer:
        next(line for line in answer.iter_lines() if '"b"' in line)
    eventually(lambda: sequences(qwen3_front, path))
    [sequence] = sequences(qwen3_front, path)
    [turn] = sequence["turns"]
    assert (turn["request_id"], turn["finish_reason"]) == ("r1", "abort")
    assert sequence["token_ids"][turn["start"] :] == [64, 65]


def two_turns(front, path):
    messages = list(QUESTION)
    for _ in range(2):
        answer = front.server.post(f"{path}/v1/chat/completions", json={"messages": messages})
        messages += [answer.json()["choices"][0]["message"], *QUESTION]
    [sequence] = sequences(front, path)
    return sequence["turns"]


def spans(*versions):
    return [dict(zip(("version", "start", "end"), each, strict=True)) for each in versions]


def test_vllms_routed_experts_and_weight_versions_are_passed_on(qwen3_front):
    ids = load("qwen3").encode("a b<|im_end|>")
    extras = {"routed_experts": "QUJD", "weight_versions": spans(("7", 0, 1), ("8", 1, 3))}
    qwen3_front.engine.script = lambda body: scored(ids, **extras)
    first, second = two_turns(qwen3_front, opened(qwen3_front, routed_experts=True))
    start = second["start"]
    assert second["weight_versions"] == spans(("7", start, start + 1), ("8", start + 1, start + 3))
    assert second["routed_experts"] == "QUJD"
    # The engine is asked only for the ids that the first turn has not covered.
    starts = [0, first["end"] - 1]
    assert [first["routed_experts_start"], second["routed_experts_start"]] == starts
    params = [body["sampling_params"] for body in qwen3_front.engine.bodies]
    assert [each["routed_experts_prompt_start"] for each in params] == starts


@pytest.mark.extended
def test_sglangs_routed_experts_and_weight_versions_are_passed_on():
    def part(ids, count, version, **more):
        meta = {"completion_tokens": count, "weight_version": version, **more}
        meta["output_token_logprobs"] = [[-0.5, token_id, None] for token_id in ids]
        return b"data: %b\n\n" % json.dumps({"output_ids": ids, "meta_info": meta}).encode()

    ending = {"finish_reason": {"type": "stop"}, "routed_experts": "QUJD"}
    parts = [part([81], 1, "7"), part([82], 2, "7"), part([2], 3, "8", **ending)]
    with replayed("smollm2", kind="sglang") as front:
        front.engine.script = lambda body: parts
        first, second = two_turns(front, opened(front, routed_experts=True))
    start = first["start"]
    assert first["weight_versions"] == spans(("7", start, start + 2), ("8", start + 2, start + 3))
    assert second["routed_experts"] == "QUJD"
    assert front.engine.bodies[1]["routed_experts_start_len"] == first["end"] - 1


def test_an_episode_is_opened_once_and_is_gone_when_deleted(qwen3_front):
    server = qwen3_front.server
    qwen3_front.engine.says("Hi")
    options = {"id": "a.b", "keep_history": False, "routed_experts": False}
    assert server.put("/episodes/a.b").json() == options
    assert server.get("/episodes/a.b").json() == {"id": "a.b", "sequences": []}
    server.post("/episodes/a.b/v1/chat/completions", json={"messages": QUESTION})
    assert server.put("/episodes/a.b", json={"keep_history": False}).status_code == 200
    assert len(sequences(qwen3_front, "/episodes/a.b")) == 1
    assert server.put("/episodes/a.b", json={"keep_history": True}).status_code == 409
    assert server.put("/episodes/c", json={"keep_histroy": True}).status_code == 400
    assert server.put("/episodes/" + "c" * 257).status_code == 400
    assert server.post("/episodes/a.b").headers["allow"] == "PUT, GET, DELETE"
    assert server.post("/episodes/a.b/v1/completions", json={"prompt": "a"}).status_code == 404
    assert server.delete("/episodes/a.b").status_code == 200
    for answer in (
        server.get("/episodes/a.b"),
        server.delete("/episodes/a.b"),
        server.get("/episodes/a.b/v1/models"),
        server.post("/episodes/a.b/v1/messages", json={"messages": QUESTION, "max_tokens": 1}),
    ):
        assert answer.status_code == 404
        assert "is unknown" in answer.json()["error"]["message"]
    assert "a.b" not in server.get("/metrics").text


@pytest.fixture(scope="module")
def small():
    """Its pool is a process, to which all of a turn's work must travel."""
    flags = ["--episode-memory-mib", 1, "--api-key", "sesame", "--api-key", "barley"]
    flags += ["--tokenizer-pool-type", "process", "--tokenizer-pool-size", 1]
    with replayed("smollm2", *flags) as front:
        front.server.headers["x-api-key"] = "sesame"
        front.engine.says("Hi")
        yield front


def test_a_key_cannot_tell_that_another_has_an_episode(small):
    def as_other(method, path, **options):
        answer = small.server.request(method, path, headers={"x-api-key": "barley"}, **options)
        return answer.status_code, answer.text

    def tries(path):
        chat = as_other("POST", f"{path}/v1/chat/completions", json={"messages": QUESTION})
        return [chat, as_other("GET", path), as_other("DELETE", path)]

    before = tries("/episodes/ours")
    small.server.put("/episodes/ours")
    assert len(two_turns(small, "/episodes/ours")) == 2
    assert tries("/episodes/ours") == before
    assert as_other("PUT", "/episodes/ours", json={"keep_history": True})[0] == 200
    assert json.loads(as_other("GET", "/episodes/ours")[1])["sequences"] == []
    assert len(sequences(small, "/episodes/ours")) == 1
    assert httpx.get(small.server.base_url.join("/episodes/ours")).status_code == 401


@pytest.mark.extended
def test_a_full_server_refuses_new_work_and_drops_nothing(small):
    def chat(path, number):
        messages = [{"role": "user", "content": f"{number} " + "antidote " * 3000}]
        return small.server.post(f"{path}/v1/chat/completions", json={"messages": messages})

    path = opened(small)
    statuses = []
    while 503 not in statuses and len(statuses) < 100:
        answer = chat(path, len(statuses))
        statuses.append(answer.status_code)
    assert "--episode-memory-mib" in answer.text
    assert len(sequences(small, path)) == statuses.count(200) == len(statuses) - 1
    assert 0.9 < small.server.metric("tokenlane_episodes_bytes") / 2**20 <= 1
    assert 503 in [small.server.put(f"/episodes/more{n}").status_code for n in range(30)]
    assert chat("", 0).status_code == 200
    small.server.delete(path)
    assert chat(opened(small), 0).status_code == 200


@pytest.mark.extended
def test_an_idle_episode_expires_and_one_at_work_does_not():
    with replayed("smollm2", "--episode-idle-timeout", 1) as front:
        idle, busy = opened(front), opened(front)
        front.engine.script = lambda body: [event([81]), 2.0, *events([2])]
        body = {"messages": QUESTION, "stream": True}
        with front.server.stream("POST", f"{busy}/v1/chat/completions", json=body) as answer:
            eventually(lambda: front.server.metric("tokenlane_episodes_expired_total"))
            time.sleep(0.2)
            assert front.server.metric("tokenlane_episodes_open") == 1
            answer.read()
        assert len(sequences(front, busy)) == 1
        answer = front.server.get(idle)
        assert (answer.status_code, "has expired" in answer.text) == (404, True)


@pytest.mark.extended
def test_several_server_processes_refuse_episodes():
    with serve(folder("tiny"), "--api-server-count", 2) as server:
        for answer in (server.put("/episodes/a"), server.get("/episodes/a/v1/models")):
            assert (answer.status_code, "--api-server-count" in answer.text) == (400, True)
