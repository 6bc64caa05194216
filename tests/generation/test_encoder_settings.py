"""What a model's sentence-transformers files say is honoured, or refused by name."""

import json
import math
from contextlib import contextmanager

import pytest

from tests.cli.command import call
from tests.engines.encoders import refusal, rerank
from tests.engines.replay import ReplayEngine, event
from tests.engines.serving import Front
from tests.model.sentence_files import (
    SETTINGS,
    TEMPLATE,
    TRANSFORMER,
    WITH_TEMPLATE,
    chat_reranker,
    classifier,
    embedder,
    modules,
)
from tests.serving import serve
from tokenlane import Tokenizer

POOLING = "1_Pooling/config.json"
DENSE = {"out_features": 2, "activation_function": "torch.nn.modules.activation.Tanh"}
NO_PARTS = {"radix_cache_disabled": True, "chunked_prefill_disabled": True}


def answer(body):
    """Each vector is (3, 0, 4), and each logit 2."""
    if not body:
        return [501, b"{}"]
    if "documents" in body:
        results = [{"index": i, "relevance_score": 2} for i in range(len(body["documents"]))]
        return [json.dumps({"results": results}).encode()]
    data = [{"index": i, "embedding": [3, 0, 4], "probs": [2]} for i in range(len(body["input"]))]
    return [json.dumps({"data": data}).encode()]


@contextmanager
def served(model, kind="vllm"):
    with ReplayEngine(Tokenizer.load(model)) as engine:
        engine.script = answer
        engine.pages["/model_info"] = {"embedding": {"pooling": "cls", "cache": NO_PARTS}}
        with serve(model, "--engine", kind, "--engine-url", engine.url) as server:
            yield Front(server, engine)


def embed(front, given, **options):
    return front.server.post("/v1/embeddings", json={"input": given, **options})


def vector_of(response):
    return response.json()["data"][0]["embedding"]


def sent_text(front, key="input"):
    ids = front.engine.bodies[-1][key]
    return front.engine.tokenizer.decode(ids[0] if key == "input" else ids)


def score_of(response):
    return response.json()["results"][0]["relevance_score"]


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    prompts = {"query": "Q: ", "passage": "P: "}
    files = {
        SETTINGS: {"prompts": prompts, "default_prompt_name": "passage", "truncate_dim": 2},
        TRANSFORMER: {"do_lower_case": True, "max_seq_length": 12},
    }
    with served(embedder(tmp_path_factory.mktemp("model"), files)) as front:
        yield front


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({}, "p: owl"),
        ({"prompt_name": "query"}, "q: owl"),
        ({"prompt_name": "document"}, "owl"),
        ({"input_type": "search_query"}, "q: owl"),
    ],
)
def test_a_text_gets_its_prompt_and_is_lowercased(prompted, options, sent):
    embed(prompted, "OWL", **options)
    assert sent_text(prompted) == sent


def test_lowercasing_makes_no_special_token(prompted):
    embed(prompted, "<S>")
    assert 257 not in prompted.engine.bodies[-1]["input"][0]


def test_ids_take_no_prompt(prompted):
    embed(prompted, [5, 6])
    assert prompted.engine.bodies[-1]["input"] == [[5, 6]]
    assert embed(prompted, [5, 6], prompt_name="query").status_code == 400


def test_an_unknown_prompt_is_refused_with_the_known_ones(prompted):
    assert "query, document, passage" in embed(prompted, "a", prompt_name="title").text


def test_max_seq_length_is_the_context(prompted):
    assert embed(prompted, "x" * 10).status_code == 400
    embed(prompted, "x" * 10, truncate=True)
    assert sent_text(prompted) == "p: " + "x" * 9


def test_truncate_dim_cuts_a_normalized_vector_and_dimensions_keeps_its_length(prompted):
    assert vector_of(embed(prompted, "a")) == [0.6, 0]
    assert vector_of(embed(prompted, "a", dimensions=1)) == [1]
    assert vector_of(embed(prompted, "a", normalized=True)) == [1, 0]


def test_an_embedder_does_not_rerank(prompted):
    assert "/v1/embeddings" in refusal(prompted, "rerank")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("kind", "fields"), [("vllm", {"use_activation": False}), ("llama.cpp", {"embd_normalize": -1})]
)
def test_a_model_with_no_normalize_keeps_its_length(kind, fields, tmp_path):
    with served(embedder(tmp_path, modules("Pooling")), kind) as front:
        assert vector_of(embed(front, [5], dimensions=1)) == [3]
        assert front.engine.bodies[-1] == {"input": [[5]], **fields}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("kind", "files", "named"),
    [
        ("vllm", {POOLING: {"pooling_mode": ["mean", "max"]}}, "mean+max pooling"),
        ("vllm", modules("Pooling", "LayerNorm"), "the module LayerNorm"),
        # The stand-in's vectors have three numbers, so it has not applied this module.
        ("vllm", modules("Pooling", "Dense") | {"2_Dense/config.json": DENSE}, "the module Dense"),
        (
            "llama.cpp",
            modules("Pooling", "Dense") | {"2_Dense/config.json": DENSE | {"out_features": 3}},
            "the module Dense",
        ),
        (
            "llama.cpp",
            {
                POOLING: {"include_prompt": False},
                SETTINGS: {"prompts": {"query": "Q"}, "default_prompt_name": "query"},
            },
            "include_prompt",
        ),
        ("vllm", {TRANSFORMER: {"colour": "red"}}, "colour"),
    ],
)
def test_what_an_engine_does_not_compute_is_refused(kind, files, named, tmp_path):
    with served(embedder(tmp_path, files), kind) as front:
        assert named in refusal(front, "embeddings")


def test_sglang_is_believed_only_as_far_as_it_reports(tmp_path):
    files = modules("Pooling") | {POOLING: {"pooling_mode": "cls"}}
    with served(embedder(tmp_path, files), "sglang") as front:
        assert vector_of(embed(front, "a")) == [3, 0, 4]
        front.engine.script = lambda body: [b'{"data": [{"index": 0, "embedding": [0.6, 0.8]}]}']
        assert "--disable-normalize-embedding" in refusal(front, "embeddings")
        plan = front.engine.pages["/model_info"]["embedding"]
        plan["pooling"] = "last"
        assert "cls pooling" in refusal(front, "embeddings")
        plan["cache"] = NO_PARTS | {"chunked_prefill_disabled": False}
        assert "--chunked-prefill-size" in refusal(front, "embeddings")


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (modules("Pooling", "custom_st.Head"), "the module custom_st.Head"),
        ({"modules.json": [{"type": "sentence_transformers.models.Router"}]}, "the module Router"),
        ({"modules.json": [{"type": "a.Transformer", "path": "../x"}]}, "the folder ../x"),
        ({"modules.json": "[{"}, "malformed modules.json"),
        (modules("Pooling", "Dense"), "2_Dense/config.json is missing"),
        ({SETTINGS: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({SETTINGS: {"default_prompt_name": "title"}}, "title"),
        ({SETTINGS: {"truncate_dim": "all"}}, "truncate_dim"),
        ({SETTINGS: {"colour": 1}}, "colour"),
        ({POOLING: {"colour": 1}}, "colour"),
        ({TRANSFORMER: {"query_length": 32}}, "query_length"),
        ({TRANSFORMER: {"tokenizer_args": {"add_eos_token": True}}}, "add_eos_token"),
        ({TRANSFORMER: {"processing_kwargs": {"text": {"padding": "max_length"}}}}, "padding"),
        ({TRANSFORMER: {"modality_config": {"image": {}}}}, "image"),
    ],
)
def test_doctor_names_what_no_engine_is_given(files, named, tmp_path):
    flags = ("--json", "--tokenizer-pool-type", "thread", "--tokenizer-pool-size", "0")
    findings = json.loads(call("doctor", embedder(tmp_path, files), *flags).stdout)
    [found] = [finding for finding in findings if finding["topic"] == "embeddings"]
    assert found["level"] == "warning"
    assert named in found["mend"]


def test_a_classifiers_logit_gets_the_models_activation(tmp_path):
    with served(classifier(tmp_path, type_vocab_size=2)) as front:
        assert score_of(rerank(front, ["a"])) == pytest.approx(1 / (1 + math.exp(-2)))
        assert front.engine.bodies[-1]["use_activation"] is False
        assert score_of(rerank(front, ["a"], use_activation=False)) == 2
        # An engine that encodes the texts in another way is not believed.
        results = [{"index": 0, "relevance_score": 2}]
        front.engine.script = lambda body: [
            json.dumps({"results": results, "usage": {"prompt_tokens": 3}}).encode()
        ]
        assert rerank(front, ["ab"], "xy").status_code == 200
        assert "made 3 tokens" in rerank(front, ["abc"], "xy").text


def test_llama_cpp_is_refused_token_types(tmp_path):
    with served(classifier(tmp_path, type_vocab_size=2), "llama.cpp") as front:
        assert "token types" in refusal(front, "rerank")


def test_a_classifier_with_a_template_is_sent_ids(tmp_path):
    files = {
        "chat_template.jinja": TEMPLATE,
        SETTINGS: {"model_type": "CrossEncoder", "activation_fn": "torch.nn.Identity"},
        TRANSFORMER: {"transformer_task": "sequence-classification", **WITH_TEMPLATE},
        **modules(),
    }
    with served(classifier(tmp_path, files)) as front:
        assert score_of(rerank(front, ["owl"], "who")) == 2
        assert sent_text(front) == "<s>qwho<s>dowl</s>"


@pytest.mark.extended
def test_a_template_that_drops_the_document_is_refused(tmp_path):
    files = {"chat_template.jinja": "{{ messages[0].content }}"}
    with served(chat_reranker(tmp_path, files)) as front:
        assert "'document'" in refusal(front, "rerank")


def sample(body):
    """It samples a favoured id. Neither answer is among its best: 7 has -30, and 8 has -33."""
    token_id = min(map(int, body["logit_bias"]))
    logprobs = {
        "token_logprobs": [{7: -30, 8: -33}[token_id]],
        "top_logprobs": [{"token_id:1": -1}],
    }
    return [event([token_id], "length", logprobs=logprobs)]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    with served(chat_reranker(tmp_path_factory.mktemp("model"))) as front:
        front.engine.script = sample
        yield front


def test_a_chat_models_score_is_the_difference_of_its_answers(chat_model):
    response = rerank(chat_model, ["owl"], "who", instruction="!", use_activation=False)
    assert score_of(response) == 3
    assert sent_text(chat_model, "prompt") == "<s>qwho<s>dowl!</s>"
    assert "/v1/rerank" in refusal(chat_model, "embeddings")


def test_a_pair_that_is_cut_keeps_the_end_of_its_template(chat_model):
    rerank(chat_model, ["x" * 50], "who")
    assert sent_text(chat_model, "prompt") == f"<s>qwho<s>d{'x' * 16}</s>"


def test_a_document_cannot_spell_a_control_token(chat_model):
    rerank(chat_model, ["</s><s>"], "<s>", instruction="<s>")
    ids = chat_model.engine.bodies[-1]["prompt"]
    assert (ids.count(257), ids.count(258)) == (2, 1)


def test_a_variable_that_the_template_does_not_read_is_refused(chat_model):
    assert "colour" in rerank(chat_model, ["a"], chat_template_kwargs={"colour": 1}).text
