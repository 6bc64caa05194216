"""`--engine vllm`, in front of a vLLM that generates."""

from contextlib import contextmanager

import pytest

from tests.engines import encoders
from tests.engines.proofs import GREEDY, Proofs
from tests.engines.serving import QUESTION, Front, eventually
from tests.peers.images import check_image_chats, one_tile_smolvlm
from tests.peers.isolated import with_weights
from tests.peers.vllm_server import generating
from tests.serving import serve
from tests.support import HUB, load

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1800)]


@contextmanager
def in_front(model, vllm):
    flags = ("--engine", "vllm", "--engine-url", vllm.base_url, "--trust-request-chat-template")
    with serve(model, *flags) as server:
        yield Front(server)


class TestSmolLM2(Proofs):
    @pytest.fixture(scope="class")
    @staticmethod
    def vllm():
        with generating(with_weights(HUB["smollm2"]), "--max-model-len", 2048) as server:
            yield server

    @pytest.fixture(scope="class")
    @staticmethod
    def front(vllm):
        with in_front(HUB["smollm2"], vllm) as front:
            yield front

    @pytest.fixture(scope="class")
    @staticmethod
    def own_reply(vllm):
        reply = vllm.post("/v1/chat/completions", json={"messages": QUESTION, **GREEDY})
        return reply.json()["choices"][0]["message"]["content"]

    def test_it_has_regexes_lark_minimums_and_allowed_ids(self, front):
        assert front.content(structured_outputs={"regex": "[0-9]{3}"}).isdigit()
        assert front.content(structured_outputs={"grammar": 'start: "a" | "b"'}) in ("a", "b")
        assert front.chat(min_tokens=10, **GREEDY).usage.completion_tokens > 10
        assert front.content(allowed_token_ids=[4461], max_tokens=2) == " blue blue"

    def test_the_longest_list_of_bad_words_is_honoured(self, front):
        words = [load("smollm2").decode([i]).strip() for i in range(8000, 12000)]
        words = [*[*filter(str.isalpha, words)][:1023], "Paris"]
        assert "Paris" in front.content(**GREEDY)
        assert "Paris" not in front.content(bad_words=words, **GREEDY)

    def test_leaving_stops_its_work(self, front, vllm):
        def is_busy():
            lines = vllm.get("/metrics").text.splitlines()
            [line] = [line for line in lines if line.startswith("vllm:num_requests_running")]
            return float(line.split()[-1]) > 0

        with front.chat(stream=True, ignore_eos=True) as stream:
            next(stream)
            eventually(is_busy)
        eventually(lambda: not is_busy())


def test_images_give_the_logprobs_of_its_own_chat(tmp_path):
    model = one_tile_smolvlm(tmp_path)
    flags = ("--enable-scale-out", "--max-model-len", 2048, "--skip-mm-profiling")
    with generating(model, *flags) as vllm, in_front(model, vllm) as front:
        check_image_chats(front, vllm)


def test_vectors_equal_sentence_transformers():
    with (
        generating(with_weights(encoders.EMBEDDER)) as vllm,
        in_front(encoders.EMBEDDER, vllm) as front,
    ):
        encoders.check_embeddings(front, 1e-4)


def test_scores_equal_sentence_transformers():
    with (
        generating(with_weights(encoders.RERANKER)) as vllm,
        in_front(encoders.RERANKER, vllm) as front,
    ):
        assert encoders.scores_of(front) == pytest.approx(encoders.reference_scores(), abs=1e-2)
