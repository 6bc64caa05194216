"""Files that people pass as a tokenizer and that tokenlane does not read, each by its kind."""

import re
from collections.abc import Iterable

from tokenlane.errors import LoadError

_PASS_THE_FOLDER = "Pass the model's folder."
_CONVERT = "Save a tokenizer.json with transformers' save_pretrained, and load that."
# Each row has a pattern for a file's name, and the file's kind.
_VOCABULARIES = (
    (r".*\.model\.v\d+(m\d+)?", "Mistral's SentencePiece model of an unknown version"),
    (r".*\.tiktoken", "a tiktoken rank file"),
    (r"sentencepiece\.bpe\.model|dict\.txt", "a fairseq vocabulary"),
    (r".*\.spm|sp.*\.model", "a SentencePiece model of another family"),
    (r"rwkv_vocab.*", "an RWKV vocabulary"),
    (r"bpe\.codes", "a fastBPE list of merges"),
    (r"vocab\.json|encoder\.json", "a vocabulary without its merges.txt"),
)
_OTHERS = (
    (r".*\.safetensors(\.index\.json)?|.*\.(bin|pth?|ckpt|onnx|npz|h5|msgpack)", "model weights"),
    (r".*\.jinja2?|chat_template\.json", "a chat template"),
    (r".*config\.json|params\.json|special_tokens_map\.json|added_tokens\.json", "a config"),
    (r".*\.(zip|gz|tgz|tar|xz|zst|bz2|7z|nemo|llamafile)", "an archive"),
    (r".*\.py", "Python code"),
    (r".*\.html?", "a web page"),
)


def refuse_by_kind(path: str, name: str) -> None:
    """For a file that did not load: raises if its name shows that it is something else."""
    if kind := _kind(name, _VOCABULARIES):
        raise LoadError(f"{path} is {kind}, which tokenlane does not read. {_CONVERT}")
    if kind := _kind(name, _OTHERS):
        raise LoadError(f"{path} is {kind}, not a tokenizer. {_PASS_THE_FOLDER}")


def refuse_unread_vocabulary(origin: str, names: Iterable[str]) -> None:
    """For a model with no file that loads: raises if it has a vocabulary of another kind."""
    for name in sorted(names):
        if kind := _kind(name, _VOCABULARIES):
            raise LoadError(
                f"{origin} has its tokens in {name}, {kind}, which tokenlane does not read "
                f"by itself. {_CONVERT}"
            )


def _kind(name: str, rows: Iterable[tuple[str, str]]) -> str | None:
    return next((kind for pattern, kind in rows if re.fullmatch(pattern, name, re.I)), None)
