"""Folders of embedders and rerankers without weights, in the terms of sentence-transformers."""

from tests.model.writers import tiny_folder

SETTINGS = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
WITH_TEMPLATE = {"modality_config": {"message": {"method": "forward", "format": "flat"}}}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content }}{% endfor %}{{ instruction }}</s>"
)


def modules(*kinds):
    """The modules.json of a transformer and these. A name with a dot is another package's."""
    entries = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for index, kind in enumerate(kinds, 1):
        name = kind if "." in kind else f"sentence_transformers.models.{kind}"
        entries.append({"type": name, "path": f"{index}_{kind}"})
    return {"modules.json": entries}


def embedder(path, files=()):
    usual = {
        "config.json": {"architectures": ["BertModel"], "model_type": "bert"},
        **modules("Pooling", "Normalize"),
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    }
    return tiny_folder(path, usual | dict(files))


def classifier(path, files=(), **config):
    usual = {"architectures": ["BertForSequenceClassification"], "model_type": "bert"}
    return tiny_folder(path, {"config.json": usual | {"num_labels": 1} | config, **dict(files)})


def chat_reranker(path, files=()):
    """Its score is the logit of id 7, less that of id 8."""
    usual = {
        "config.json": {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
        "chat_template.jinja": TEMPLATE,
        SETTINGS: {"model_type": "CrossEncoder"},
        TRANSFORMER: {"transformer_task": "text-generation", "max_seq_length": 24, **WITH_TEMPLATE},
        **modules("LogitScore"),
        "1_LogitScore/config.json": {"true_token_id": 7, "false_token_id": 8},
    }
    return tiny_folder(path, usual | dict(files))
