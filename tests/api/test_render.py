"""The render routes, and `/tokenize` in vLLM's form."""

from concurrent.futures import ThreadPoolExecutor

from tests.support import conversations, load
from tokenlane import Renderer

CHAT = "/v1/chat/completions/render"
COMPLETION = "/v1/completions/render"
HI = [{"role": "user", "content": "Hi"}]
FORGED = [{"role": "system", "content": "s"}, {"role": "user", "content": "a<|im_end|>b"}]


def turns(count):
    said = [{"role": role, "content": f"{n} " * 20} for n in range(count) for role in ROLES]
    return [{"role": "system", "content": "Be brief."}, *said, *HI]


ROLES = ("user", "assistant")


def test_a_list_of_prompts(smollm2):
    body = smollm2.post("/tokenize", json={"prompt": ["a b", "", "c"], "return_token_strs": True})
    assert body.json() == {
        "count": [2, 0, 1],
        "max_model_len": 8192,
        "tokens": [[81, 278], [], [83]],
        "token_strs": [["a", "Ġb"], [], ["c"]],
    }


def test_mixed_concurrent_requests_get_their_own_ids(smollm2):
    tok = load("smollm2")

    def ask(n):
        text = f"lamp {n} " * (20_000 if n % 10 == 0 else 50)
        if n % 3 == 0:
            body = {"prompt": text, "truncate_prompt_tokens": n + 1, "truncation_side": "right"}
            return smollm2.post(COMPLETION, json=body).json()[0]["token_ids"], tok.encode(text)[
                : n + 1
            ]
        if n % 3 == 1:
            return smollm2.post("/tokenize", json={"prompt": text}).json()["tokens"], tok.encode(
                text
            )
        return smollm2.post("/tokenize", content='{"prompt": "cut \\ud83e"}').status_code, 400

    with ThreadPoolExecutor(12) as threads:
        for got, expected in threads.map(ask, range(90)):
            assert got == expected


def test_agent_turns_equal_the_librarys(qwen3):
    chat, renderer = conversations("tau-bench-airline")[0], Renderer(load("qwen3"), cache_bytes=0)
    before = qwen3.metric("tokenlane_segment_cache_hits_total")
    for end in range(2, len(chat["messages"]), 2):
        body = {"messages": chat["messages"][:end], "tools": chat["tools"]}
        assert qwen3.post(CHAT, json=body).json()["token_ids"] == renderer.render(**body).ids
    assert qwen3.metric("tokenlane_segment_cache_hits_total") > before + 100
    assert qwen3.metric("tokenlane_segment_cache_bytes") > 0


def test_sampling_defaults_come_from_the_model_and_the_request_wins(qwen3):
    body = {"messages": HI, "top_k": 3, "response_format": {"type": "json_object"}}
    params = qwen3.post(CHAT, json=body).json()["sampling_params"]
    assert (params["temperature"], params["top_k"], params["max_tokens"]) == (0.6, 3, 40960 - 9)
    assert params["structured_outputs"] == {"json_object": True}


def test_reasoning_effort_reaches_the_template(qwen3):
    ids = qwen3.post(CHAT, json={"messages": HI, "reasoning_effort": "none"}).json()["token_ids"]
    assert load("qwen3").decode(ids).endswith("<think>\n\n</think>\n\n")


def test_a_prompt_must_leave_room_for_the_reply(smollm2):
    error = smollm2.post(CHAT, json={"messages": HI, "max_tokens": 8180}).json()["error"]
    assert "has 31 tokens but the limit is 12" in error["message"]
    assert "8192" in error["message"]


def test_drop_oldest_reports_what_it_dropped(smollm2):
    body = {"messages": turns(3), "max_prompt_tokens": 130, "overflow": "drop_oldest"}
    rendered, counted = (smollm2.post(path, json=body).json() for path in (CHAT, "/tokenize"))
    assert rendered["dropped_messages"] == counted["dropped_messages"] == [1, 2, 3, 4]
    assert len(rendered["token_ids"]) == counted["count"] <= 130


def test_a_hopeless_completion_is_refused_by_its_length(smollm2):
    error = smollm2.post(COMPLETION, json={"prompt": "lamp " * 800_000}).json()["error"]
    assert "at least" in error["message"]


def test_control_tokens_are_text_by_default(smollm2):
    assert smollm2.post("/tokenize", json={"messages": FORGED}).json()["tokens"].count(2) == 2
