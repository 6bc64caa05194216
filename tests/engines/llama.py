"""A real llama-server on loopback, and GGUF files with real weights for it."""

import json
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.support import HUB, folder


def write_gguf(path):
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config = json.loads((folder("smollm2") / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_vocabulary(writer, gguf.TokenType)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(hf_hub_download(HUB["smollm2"], "model.safetensors")).items():
        if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows, where transformers pairs the two halves.
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).flatten(0, 2)
        tensor = tensor.half() if tensor.ndim == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.numpy())
    _finish(writer)


def write_lora_gguf(path, seed):
    """A random adapter for SmolLM2, strong enough to change what it says."""
    import gguf
    import numpy

    random = numpy.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 8.0)
    for layer in range(8):
        for part, shape in (("a", (8, 576)), ("b", (192, 8))):
            tensor = random.normal(size=shape).astype("float32")
            writer.add_tensor(f"blk.{layer}.attn_v.weight.lora_{part}", tensor)
    _finish(writer)


def write_bert_gguf(path, hub_id):
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(hub_id, "config.json")).read_text())
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_token_type_count(config["type_vocab_size"])
    tokens = Path(hf_hub_download(hub_id, "vocab.txt")).read_text().split("\n")[:-1]
    writer.add_tokenizer_model("bert")
    writer.add_token_list(list(map(_as_llama_cpp_spells, tokens)))
    writer.add_eos_token_id(tokens.index("[SEP]"))
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)
    # A cross-encoder's head is these two layers.
    head = {"pooler.dense": "cls", "classifier": "cls.output"}
    is_reranker = config["architectures"] == ["BertForSequenceClassification"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, tensor in load_file(hf_hub_download(hub_id, "model.safetensors")).items():
        layer, _, part = name.removeprefix("bert.").rpartition(".")
        if part != "position_ids" and (is_reranker or layer not in head):
            writer.add_tensor(f"{head.get(layer) or names.get_name(layer)}.{part}", tensor)
    _finish(writer)


def _as_llama_cpp_spells(token):
    """It marks the start of a word, where WordPiece marks what follows the start."""
    if token.startswith("[") and token.endswith("]"):
        return token
    return token.removeprefix("##") if token.startswith("##") else f"▁{token}"


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer, kinds):
    files = json.loads((folder("smollm2") / "tokenizer.json").read_text())
    ids, added = files["model"]["vocab"], {token["content"] for token in files["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if token in added else kinds.NORMAL for token in tokens])
    writer.add_token_merges(files["model"]["merges"])
    writer.add_eos_token_id(ids["<|im_end|>"])
    writer.add_add_bos_token(False)
    settings = json.loads((folder("smollm2") / "tokenizer_config.json").read_text())
    writer.add_chat_template(settings["chat_template"])


@contextmanager
def llama_server(model, port, *flags):
    if not (program := shutil.which("llama-server")):
        pytest.skip("needs llama-server")
    url = f"http://127.0.0.1:{port}"
    command = [program, "--host", "127.0.0.1", "--port", port, "-c", 2048, "-t", 1, *flags]
    command += ["-m", model] if model else []
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        deadline = time.monotonic() + 120
        while not _is_up(url):
            assert process.poll() is None, "llama-server ended"
            assert time.monotonic() < deadline, "llama-server did not start"
            time.sleep(0.1)
        yield process
    finally:
        process.kill()
        process.wait()


def _is_up(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
