"""The files from before `tokenizer.json`.

They hold only a vocabulary. The other rules were in the code of a transformers class, so this
module supplies them for the classes that it knows.
"""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from tokenlane.errors import LoadError
from tokenlane.model import components
from tokenlane.model.added_tokens import named_tokens
from tokenlane.model.files import Config, Folder, read_text
from tokenlane.model.gguf.splits import SPLITS
from tokenlane.model.pipeline import AddedToken, Pipeline
from tokenlane.model.sentencepiece import read_sentencepiece

# Families are tokenizer classes or, where the config names none, model types.
_SENTENCEPIECE = {"", "llama", "mistral", "mixtral", "phi3", "gemma", "gemma2", "t5", "mt5"}
_GPT2 = {"", "gpt2", "codegen", "gpt_neo", "gptj"}
_ROBERTA = {"roberta", "bart", "longformer", "led"}
_QWEN2 = {"qwen2", "qwen3", "qwen2_moe", "qwen3_moe"}
_BERT = {"", "bert", "distilbert", "electra", "mobilebert"}
_GENERIC_CLASSES = {"pretrained", "tokenizersbackend", "sentencepiecebackend"}
_ADDED = "added_tokens_decoder"
_BOTH_ENDS = {"add_bos_token": True, "add_eos_token": True}


def read_sentencepiece_model(file: Path, config: Config) -> tuple[Pipeline, Config]:
    # A file of this name comes from fairseq, whose ids differ from those in the file.
    is_renumbered = file.name == "sentencepiece.bpe.model"
    family = _known_family(file, config, set() if is_renumbered else _SENTENCEPIECE)
    added = _added_tokens_file(Folder(file.parent))
    pipeline, defaults = read_sentencepiece(file)
    if family in ("t5", "mt5"):
        added |= _sentinels(pipeline, config, family)
    return pipeline, defaults | {_ADDED: added} | config


def read_vocab_and_merges(file: Path, config: Config) -> tuple[Pipeline, Config]:
    family = _known_family(file, config, _GPT2 | _ROBERTA | _QWEN2)
    folder = Folder(file.parent)
    pipeline, defaults = _byte_level(folder, config, family)
    return pipeline, defaults | {_ADDED: _added_tokens_file(folder)} | config


def read_wordpiece_vocab(file: Path, config: Config) -> tuple[Pipeline, Config]:
    _known_family(file, config, _BERT)
    return _wordpiece(file, {_ADDED: _added_tokens_file(Folder(file.parent))} | config)


def _known_family(file: Path, config: Config, known: set[str]) -> str:
    """The model's family. Raises if it is not one of those whose rules are known."""
    refuse_remote_code(str(file.parent), config)
    family = _family(config, Folder(file.parent))
    if family not in known:
        raise LoadError(
            f"{file} does not decide the ids: its tokenizer class ({family or 'unnamed'}) adds "
            "rules that tokenlane does not know. Save a tokenizer.json with transformers' "
            "save_pretrained, and load that."
        )
    return family


def refuse_remote_code(origin: str, config: Config) -> None:
    code = config.get("auto_map")
    if isinstance(code, list) or (isinstance(code, dict) and "AutoTokenizer" in code):
        raise LoadError(
            f"{origin} has no tokenizer.json, and its tokenizer needs remote code, which "
            "tokenlane never runs. Use a copy of the model that has a tokenizer.json, or a GGUF."
        )


def _family(config: Config, folder: Folder) -> str:
    model = folder.json("config.json")
    name = str(config.get("tokenizer_class") or model.get("tokenizer_class") or "")
    family = name.removesuffix("Fast").removesuffix("Tokenizer").lower()
    if family and family not in _GENERIC_CLASSES:
        return "llama" if family == "codellama" else family
    return str(model.get("model_type") or "")


def _added_tokens_file(folder: Folder) -> Config:
    """`added_tokens.json` in the form that replaced it."""
    return {str(i): {"content": text} for text, i in folder.json("added_tokens.json").items()}


def _sentinels(pipeline: Pipeline, config: Config, family: str) -> Config:
    """T5 appends `<extra_id_N>` to its pieces, the highest N first."""
    count = config.get("extra_ids", 100 if family == "t5" else 0)
    if type(count) is not int or not 0 <= count <= 10_000:
        raise LoadError('"extra_ids" in tokenizer_config.json must be a count, such as 100.')
    last = len(pipeline.vocab()) + count - 1
    return {str(last - n): {"content": f"<extra_id_{n}>", "special": True} for n in range(count)}


def _wordpiece(file: Path, config: Config) -> tuple[Pipeline, Config]:
    lines = read_text(file).rstrip("\n ").split("\n")
    vocab = {spelling.rstrip(" "): token_id for token_id, spelling in enumerate(lines)}
    usual = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad", "mask")}
    named = {k: text for k, text in (usual | named_tokens(config)).items() if text in vocab}
    if not named.keys() >= {"unk_token", "cls_token", "sep_token"}:
        raise LoadError(f"{file} lacks [UNK], [CLS] or [SEP]. Download it again.")
    accents = config.get("strip_accents")
    pipeline = components.wordpiece(
        vocab,
        named["unk_token"],
        lowercase=bool(config.get("do_lower_case", True)),
        strip_accents=None if accents is None else bool(accents),
        split_han=bool(config.get("tokenize_chinese_chars", True)),
    )
    first = vocab[named["cls_token"]]
    last = vocab[named["sep_token"]]
    return replace(pipeline, prefix_ids=(first,), suffix_ids=(last,)), named | config


def _byte_level(folder: Folder, config: Config, family: str) -> tuple[Pipeline, Config]:
    try:
        vocab = msgspec.convert(folder.json("vocab.json"), dict[str, int])
        model = components.model("BPE", vocab=vocab, merges=_merges(folder, vocab))
    except ValueError as error:
        raise LoadError(
            f"{folder.path / 'vocab.json'} must map tokens to ids ({error}). Download it again."
        ) from error
    if any(spelling.endswith("</w>") for spelling in vocab) or "Ġ" not in vocab:
        raise LoadError(
            f"{folder.path / 'vocab.json'} is not a byte-level vocabulary. Save a tokenizer.json "
            "with transformers' save_pretrained, and load that."
        )
    first_step = components.byte_level(add_prefix_space=bool(config.get("add_prefix_space")))
    pipeline = Pipeline(model=model, pre_tokenizer=first_step, decoder=components.byte_level())
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
    if family in _QWEN2:
        splits = [*map(components.split, SPLITS["qwen2"].patterns)]
        splits.append(components.byte_level(use_regex=False))
        pre_tokenizer = components.sequence("pretokenizers", splits)
        pipeline = replace(pipeline, normalizer={"type": "NFC"}, pre_tokenizer=pre_tokenizer)
        del names["bos_token"]
    elif family in _ROBERTA:
        names = {"bos_token": "<s>", "eos_token": "</s>"}
        names |= {f"{name}_token": f"<{name}>" for name in ("unk", "pad")}
        if "<s>" in vocab and "</s>" in vocab:
            ends = components.roberta_ends(vocab["<s>"], vocab["</s>"])
            pipeline = replace(pipeline, post_processor=ends)
        if "<mask>" in vocab:
            mask = AddedToken(vocab["<mask>"], "<mask>", special=True, lstrip=True)
            pipeline = replace(pipeline, added_tokens=(mask,))
            names["mask_token"] = mask.content
    known = {name: text for name, text in names.items() if text in vocab}
    return pipeline, known | (_BOTH_ENDS if family in _ROBERTA else {})


def _merges(folder: Folder, vocab: dict[str, int]) -> list[tuple[str, str]]:
    path = folder.path / "merges.txt"
    merges = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        left, _, right = line.strip(" ").partition(" ")
        if left in vocab and right in vocab and left + right in vocab:
            merges.append((left, right))
        elif left and not line.startswith("#version"):
            raise LoadError(
                f"Line {number} of {path} is not two tokens that join into one of vocab.json. "
                "Download both files again."
            )
    return merges
