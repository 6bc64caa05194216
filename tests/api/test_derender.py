import json

import pytest

from tests.api.test_vllm_captures import replay
from tests.reply.replies import TOOLS, add_up, encode, summary
from tests.support import data, load

CHAT, TEXT = "/v1/chat/completions/derender", "/v1/completions/derender"
ASK = {"messages": [{"role": "user", "content": "Hi"}]}
OUTPUT = (
    "<think>\nNext: 🦉\n</think>\n\nOk. Nex\n"
    '<tool_call>\n{"name": "f", "arguments": {"s": "Next: 🦉"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call><|im_end|>'
)
EXPECTED = ("Ok. Nex", "Next: 🦉", [("f", '{"s": "Next: 🦉"}'), ("g", "{}")])


def generated(ids, finish_reason=None, **fields):
    choice = {"index": 0, "token_ids": ids, "finish_reason": finish_reason, **fields}
    return {"request_id": "r1", "choices": [choice]}


def post(server, path, **body):
    response = server.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def stream(servers, path, chunks, **body):
    """The choices of each answer, and each state. The servers take turns."""
    choices, states = [], [None]
    for at, chunk in enumerate(chunks):
        server = servers[at % len(servers)]
        answer = post(
            server, path, stream=True, generate_chunk=chunk, stream_state=states[-1], **body
        )
        choices += answer["chunk"]["choices"]
        states.append(answer["stream_state"])
    return choices, states[1:]


def one_by_one(ids, finish_reason="length"):
    return [*(generated([i]) for i in ids), generated([], finish_reason)]


def assert_agrees(ours, theirs):
    """Each field that vLLM fills has the same value here."""
    if isinstance(theirs, dict):
        for key, value in theirs.items():
            if value is not None and key != "created":
                assert_agrees(ours[key], value)
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_agrees(*pair)
    else:
        assert ours == theirs


@pytest.mark.parametrize("name", ["chat_derender_with_stop", "completion_derender"])
def test_the_answer_agrees_with_vllms(smollm2, name):
    capture, response = replay(smollm2, name)
    assert_agrees(response.json(), capture["response"])


def test_a_stream_agrees_with_vllms(smollm2):
    state = None
    for path in sorted(data("wire", "vllm-render").glob("chat_derender_stream_*")):
        capture = json.loads(path.read_text())
        answer = post(smollm2, CHAT, **capture["request"] | {"stream_state": state})
        assert_agrees(answer["chunk"], capture["response"]["chunk"])
        state = answer["stream_state"]
    assert state["version"] == 1


@pytest.mark.parametrize("name", ["empty", "negative", "oov", "u32"])
def test_bad_ids_are_refused(smollm2, name):
    assert replay(smollm2, f"err_derender_{name}")[1].status_code == 400


def test_reasoning_and_calls_are_the_same_whole_and_streamed(qwen3):
    ids, request = encode(load("qwen3"), OUTPUT), ASK | {"tools": TOOLS, "stop": "Next:"}
    (choice,) = post(qwen3, CHAT, generate_response=generated(ids, "stop"), chat_request=request)[
        "choices"
    ]
    message = choice["message"]
    assert summary(message["content"], message["reasoning"], message["tool_calls"]) == EXPECTED
    assert choice["finish_reason"] == "tool_calls"
    choices, _ = stream([qwen3], CHAT, one_by_one(ids, "stop"), chat_request=request)
    assert summary(*add_up([choice["delta"] for choice in choices])) == EXPECTED
    assert [c["finish_reason"] for c in choices if c["finish_reason"]] == ["tool_calls"]
    assert [c["delta"]["role"] for c in choices[:2]] == ["assistant", None]


def test_the_request_decides_what_is_parsed_and_shown(qwen3):
    def message(**options):
        response = generated(encode(load("qwen3"), OUTPUT), "stop")
        request = ASK | {"tools": TOOLS, **options}
        return post(qwen3, CHAT, generate_response=response, chat_request=request)["choices"][0][
            "message"
        ]

    assert "<tool_call>" in message(tool_choice="none")["content"]
    assert message(include_reasoning=False)["reasoning"] is None
    assert len(message(parallel_tool_calls=False)["tool_calls"]) == 1


def test_the_prompt_says_whether_reasoning_is_open(qwen3):
    tok = load("qwen3")
    prompt_ids, response = (
        encode(tok, "<|im_start|>assistant\n<think>\n"),
        generated(encode(tok, "Hm")),
    )
    answer = post(qwen3, CHAT, generate_response=response, prompt_token_ids=prompt_ids)
    assert answer["choices"][0]["message"] == {
        "role": "assistant",
        "content": None,
        "reasoning": "Hm",
        "refusal": None,
    }


def test_another_process_resumes_a_stream_whose_state_does_not_grow(smollm2, smollm2_front):
    ids = encode(load("smollm2"), "a 🦉 EN " * 8 + "END more")
    request = {"prompt": "x", "stop": ["END"]}
    servers = [smollm2, smollm2_front.server]
    choices, states = stream(servers, TEXT, one_by_one(ids), completion_request=request)
    assert "".join(choice["text"] for choice in choices) == "a 🦉 EN " * 8
    ends = [(c["finish_reason"], c["stop_reason"]) for c in choices if c["finish_reason"]]
    assert ends == [("stop", "END")]
    assert max(len(json.dumps(state)) for state in states) < 160


def test_a_prompt_that_ends_mid_character_is_not_echoed(smollm2):
    choices, _ = stream([smollm2], CHAT, [generated([121])], prompt_token_ids=[2231, 180, 235])
    assert choices[0]["delta"]["content"] == "鑫"


def test_the_choices_of_a_stream_stay_apart(smollm2):
    chunks = [generated([180]), generated([2231], index=1), generated([235, 121], "length")]
    choices, _ = stream([smollm2], TEXT, chunks)
    assert [(c["index"], c["text"]) for c in choices] == [(0, ""), (1, "ok"), (0, "鑫")]


def test_completions_number_their_choices_and_can_echo(smollm2):
    answer = post(
        smollm2,
        TEXT,
        generate_responses=[
            generated([2231], "length"),
            generated([540, 30], "stop", stop_reason=30),
        ],
        prompt_tokens=[1, 2],
        completion_request={"prompt": ["a", "b c"], "echo": True},
    )
    found = [(c["index"], c["text"], c["stop_reason"]) for c in answer["choices"]]
    assert found == [(0, "aok", None), (1, "b c more", 30)]
    assert answer["usage"]["total_tokens"] == 6


def scored(ids):
    top = [{"token_id": 49200, "logprob": -9.0}]
    content = [{"token_id": i, "logprob": -1.0, "rank": 1, "top_logprobs": top} for i in ids]
    return generated(ids, logprobs={"content": content})


def test_logprobs_have_true_bytes_and_end_at_the_stop(smollm2):
    response, request = scored([180, 235, 121, 36588, 540]), ASK | {"stop": "END"}
    answer = post(smollm2, CHAT, generate_response=response, chat_request=request)
    content = answer["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in content for byte in entry["bytes"]).decode() == "鑫 END"
    assert content[0]["top_logprobs"] == [{"token": "", "logprob": -9.0, "bytes": []}]


def test_text_offsets_go_on_across_chunks(smollm2):
    choices, _ = stream([smollm2], TEXT, [scored([2231, 540]), scored([30])])
    assert [choice["logprobs"]["text_offset"] for choice in choices] == [[0, 2], [7]]


def test_a_last_chunk_of_usage_is_passed_on(smollm2):
    chunk = {"choices": [], "usage": {"total_tokens": 3}}
    assert (
        post(smollm2, CHAT, stream=True, generate_chunk=chunk)["chunk"]["usage"] == chunk["usage"]
    )


def test_a_bad_state_is_refused(smollm2):
    _, (good,) = stream([smollm2], CHAT, [generated([180])])
    _, (of_text,) = stream([smollm2], TEXT, [generated([180])])
    cut = good | {"choices": {"0": {"stream": good["choices"]["0"]["stream"][:-2]}}}
    for state in (good | {"version": 2}, {"prev_token_ids": [1]}, of_text, cut, "x"):
        body = {"stream": True, "generate_chunk": generated([235]), "stream_state": state}
        response = smollm2.post(CHAT, json=body)
        assert response.status_code == 400
        assert "stream_state" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {}, "generate_response"),
        (CHAT, {"stream": True}, "generate_chunk"),
        (
            CHAT,
            {"generate_response": generated([1]), "prompt_token_ids": [2**40]},
            "prompt_token_ids",
        ),
        (
            TEXT,
            {"generate_responses": [generated([1])], "prompt_token_ids": [[1], [2]]},
            "prompt_token_ids",
        ),
        (
            CHAT,
            {
                "generate_response": generated([1]),
                "prompt_token_ids": [1],
                "chat_request": ASK | {"tools": TOOLS},
            },
            "reply_format",
        ),
    ],
)
def test_a_bad_request_names_its_parameter(smollm2, path, body, param):
    response = smollm2.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_openapi_describes_both_answers(smollm2, path):
    answers = smollm2.get("/openapi.json").json()["paths"][path]["post"]["responses"]
    choices = answers["200"]["content"]["application/json"]["schema"]["anyOf"]
    assert [choice["$ref"].rpartition("/")[2] for choice in choices] == ["Completion", "Streamed"]


def test_usage_takes_the_engines_count_of_the_prompt_unless_one_is_given(smollm2):
    cached = {"cached_tokens": 4}
    usage = {"prompt_tokens": 7, "completion_tokens": 1, "prompt_tokens_details": cached}
    response = generated([2231]) | {"usage": usage}
    found = post(smollm2, CHAT, generate_response=response)["usage"]
    assert (found["total_tokens"], found["prompt_tokens_details"]) == (8, cached)
    assert post(smollm2, TEXT, generate_responses=[response] * 2)["usage"]["total_tokens"] == 16
    chunk = post(smollm2, CHAT, stream=True, generate_chunk=response, prompt_tokens=2)["chunk"]
    assert chunk["usage"]["total_tokens"] == 3


def test_text_offsets_begin_after_the_echo(smollm2):
    request = {"prompt": "abc", "echo": True}
    answer = post(
        smollm2, TEXT, generate_responses=[scored([2231, 30])], completion_request=request
    )
    assert answer["choices"][0]["logprobs"]["text_offset"] == [3, 5]
