"""`--engine sglang`, in front of an SGLang that generates."""

from contextlib import contextmanager

import pytest

from tests.engines import encoders
from tests.engines.proofs import GREEDY, Proofs
from tests.engines.serving import QUESTION, Front, eventually
from tests.peers.images import check_image_chats, small_qwen_vl
from tests.peers.isolated import with_weights
from tests.peers.sglang_server import sglang
from tests.serving import serve
from tests.support import HUB

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1800)]
# With its prefix cache on, SGLang gives BERT wrong vectors, or crashes.
FOR_BERT = ("--is-embedding", "--disable-radix-cache")


@contextmanager
def in_front(model, engine):
    flags = ("--engine", "sglang", "--engine-url", engine.base_url, "--trust-request-chat-template")
    with serve(model, *flags) as server:
        yield Front(server)


def reply_of(engine):
    reply = engine.post("/v1/chat/completions", json={"messages": QUESTION, **GREEDY})
    return reply.json()["choices"][0]["message"]["content"]


class TestSmolLM2(Proofs):
    @pytest.fixture(scope="class")
    @staticmethod
    def engine():
        with sglang(with_weights(HUB["smollm2"]), "--context-length", 2048) as server:
            yield server

    @pytest.fixture(scope="class")
    @staticmethod
    def front(engine):
        with in_front(HUB["smollm2"], engine) as front:
            yield front

    @pytest.fixture(scope="class")
    @staticmethod
    def own_reply(engine):
        return reply_of(engine)

    # SGLang samples with a seed only through a compiled kernel, which its release lacks for CPUs.
    test_a_seed_repeats_a_sample_and_its_choices_differ = None

    def test_it_has_regexes_gbnf_minimums_and_a_cache(self, front):
        assert front.content(structured_outputs={"regex": "[0-9]{3}"}).isdigit()
        assert front.content(structured_outputs={"grammar": 'root ::= "a" | "b"'}) in ("a", "b")
        usage = front.chat(min_tokens=10, **GREEDY).usage
        assert usage.completion_tokens > 10
        assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1

    def test_a_reply_may_fill_the_context(self, front):
        context = front.client.models.list().data[0].max_model_len
        reply = front.complete([504] * (context - 3), ignore_eos=True, max_tokens=3)
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 3)

    def test_leaving_stops_its_work(self, front, engine):
        def is_busy():
            [load] = engine.get("/v1/loads").json()["loads"]
            return load["num_running_reqs"] > 0

        with front.chat(stream=True, ignore_eos=True) as stream:
            next(stream)
            eventually(is_busy)
        eventually(lambda: not is_busy())


def test_its_incremental_stream_and_our_tokenizer_give_the_same_reply():
    flags = ("--incremental-streaming-output", "--stream-interval", 3)
    with (
        sglang(with_weights(HUB["smollm2"]), *flags, TOKENLANE_SGLANG="1") as engine,
        in_front(HUB["smollm2"], engine) as front,
    ):
        assert "tokenlane wraps the tokenizer" in engine.log.read_text()
        Proofs().test_greedy_text_is_the_engines_own(front, reply_of(engine))
        Proofs().test_logprobs_rank_the_greedy_token_first(front)
        Proofs().test_a_prompts_logprobs_are_those_of_generating_it(front)
        Proofs().test_output_under_a_schema_validates(front)


def test_images_give_the_logprobs_of_its_own_chat(tmp_path):
    model = small_qwen_vl(tmp_path)
    with (
        sglang(model, "--mm-attention-backend", "sdpa") as engine,
        in_front(model, engine) as front,
    ):
        check_image_chats(front, engine)


def test_vectors_equal_sentence_transformers():
    with (
        sglang(with_weights(encoders.EMBEDDER), *FOR_BERT) as engine,
        in_front(encoders.EMBEDDER, engine) as front,
    ):
        # Whatever a BERT's files say, SGLang takes the vector of its first token.
        encoders.check_embeddings(front, 1e-4, pooling="cls")


def test_scores_equal_sentence_transformers():
    with (
        sglang(with_weights(encoders.RERANKER), *FOR_BERT) as engine,
        in_front(encoders.RERANKER, engine) as front,
    ):
        expected = encoders.reference_scores(front.client.models.list().data[0].max_model_len)
        assert encoders.scores_of(front) == pytest.approx(expected, abs=1e-2)
