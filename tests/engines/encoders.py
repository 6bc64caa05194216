"""Embedders and rerankers with weights, and checks against what sentence-transformers gives.

Two are real. The others are tiny, have random weights, and are saved by sentence-transformers.
"""

import json
from functools import partial

import pytest

from tests.support import HUB, folder

EMBEDDER = HUB["minilm"]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has 3.5 million registered inhabitants.",
    "Café 你好 🦉 ΟΔΟΣ",
    "Berlin is known for its museums.\n",
    "The river runs past the old mill, and on to the sea. " * 60,
]
PROMPTS = {"query": "Find this: ", "document": "A Passage: "}
PAIR_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ instruction }}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    # Large weights make each token count.
    "initializer_range": 0.2,
}


def _save_transformer(path, architecture, vocabulary, template=None, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder(vocabulary))
    tokenizer.chat_template = template
    kind = getattr(transformers, architecture)
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    kind(kind.config_class(vocab_size=len(tokenizer), **_SIZES, **ids, **settings)).save_pretrained(
        path
    )
    tokenizer.save_pretrained(path)
    return str(path)


def _xlm_r(path, architecture, **settings):
    sizes = {"max_position_embeddings": 514, "type_vocab_size": 1}
    # transformers no longer writes this, and vLLM and SGLang still read it.
    settings["position_embedding_type"] = "absolute"
    return _save_transformer(path, architecture, "xlm-roberta", **sizes, **settings)


def _llama(path, architecture, **settings):
    sizes = {"max_position_embeddings": 512, "num_key_value_heads": 2}
    return _save_transformer(path, architecture, "smollm2", PAIR_TEMPLATE, **sizes, **settings)


def tiny_embedder(path, pooling="mean", *, include_prompt=True, dense=False, normalize=False):
    """It lowercases, has a default prompt, reads 24 tokens, and keeps 20 numbers."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    layers = [
        modules.Transformer(_xlm_r(path / "base", "XLMRobertaModel")),
        modules.Pooling(64, pooling, include_prompt),
    ]
    layers += [modules.Dense(layers[1].get_embedding_dimension(), 32)] if dense else []
    layers += [modules.Normalize()] if normalize else []
    options = {"prompts": dict(PROMPTS), "default_prompt_name": "document", "truncate_dim": 20}
    SentenceTransformer(modules=layers, **options).save(str(path), create_model_card=False)
    # As releases before 6 wrote it, and as most models on the hub have it.
    settings = {"max_seq_length": 24, "do_lower_case": True}
    (path / "sentence_bert_config.json").write_text(json.dumps(settings))
    return path


def tiny_chat_embedder(path):
    """Its texts go into a template, and its last token gives the vector."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(_llama(path / "base", "LlamaModel"), max_seq_length=48)
    layers = [first, modules.Pooling(64, "lasttoken"), modules.Normalize()]
    model = SentenceTransformer(modules=layers, prompts=dict(PROMPTS))
    model.save(str(path), create_model_card=False)
    return path


def tiny_static_embedder(path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder("bert") / "tokenizer.json"))
    tokenizer.enable_truncation(100)
    layers = [modules.StaticEmbedding(tokenizer, embedding_dim=16)]
    model = SentenceTransformer(modules=layers, prompts=dict(PROMPTS))
    model.save(str(path), create_model_card=False)
    return path


def tiny_reranker(path):
    """Built on XLM-R, with a sigmoid and a default prompt."""
    return _save_reranker(
        path, _xlm_r(path / "base", "XLMRobertaForSequenceClassification", num_labels=1)
    )


def tiny_chat_reranker(path, head="ForCausalLM"):
    """With the usual head, `CrossEncoder` gives it a `LogitScore` of "yes" against "no"."""
    model = _llama(path / "base", f"Llama{head}", num_labels=1)
    return _save_reranker(path, model, {"chat_template": {"add_generation_prompt": True}})


def _save_reranker(path, base, processing=()):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(base, max_length=64, prompts=dict(PROMPTS), default_prompt_name="query")
    model[0].processing_kwargs.update(processing)
    model.save(str(path), create_model_card=False)
    return path


# What builds each kind. The real one needs no building.
RERANKERS = {
    "real": None,
    "sigmoid": tiny_reranker,
    "logits": tiny_chat_reranker,
    "template": partial(tiny_chat_reranker, head="ForSequenceClassification"),
}


def check_embeddings(front, source, tolerance):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(source))
    for name in (None, "query"):
        options = {"truncate_prompt_tokens": -1, "prompt_name": name}
        reply = front.client.embeddings.create(model="", input=TEXTS, extra_body=options)
        expected = model.encode(TEXTS, prompt_name=name).tolist()
        for item, vector in zip(reply.data, expected, strict=True):
            assert item.embedding == pytest.approx(vector, abs=tolerance)


def rerank(front, documents=TEXTS, query=QUERY, **options):
    return front.server.post("/v1/rerank", json={"query": query, "documents": documents, **options})


def check_scores(front, source, tolerance, max_length=None):
    from sentence_transformers import CrossEncoder
    from torch.nn import Identity

    model = CrossEncoder(str(source), max_length=max_length)
    for query, activation in [(QUERY, None), (QUERY, Identity()), (TEXTS[-1], Identity())]:
        response = rerank(front, TEXTS, query, use_activation=activation is None)
        assert response.status_code == 200, response.text
        results = sorted(response.json()["results"], key=lambda result: result["index"])
        expected = model.predict([(query, text) for text in TEXTS], activation_fn=activation)
        scores = [result["relevance_score"] for result in results]
        assert scores == pytest.approx(expected.tolist(), abs=tolerance)


def refusal(front, route):
    body = {"input": TEXTS[0]} if route == "embeddings" else {"query": QUERY, "documents": TEXTS}
    response = front.server.post(f"/v1/{route}", json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]
