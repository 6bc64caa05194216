"""The kinds of file that hold a vocabulary, and the function that reads each.

A new kind is one more row of `LOADERS`. Folders, hub downloads and error messages all follow the
table. GGUF has no row, since such a file can have any name and replaces the configs as well.
"""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from tokenlane.errors import LoadError
from tokenlane.model import layout, mistral_files, older_files, tiktoken_files
from tokenlane.model.files import Config, open_ranges, read_text
from tokenlane.model.pipeline import Pipeline, parse_pipeline

_PASS_THE_FOLDER = "Pass the model's folder."
_CONVERT = "Save a tokenizer.json with transformers' save_pretrained, and load that."
# Files that people pass as a tokenizer and that no loader reads: a pattern for the name, and the
# file's kind.
_UNREAD_VOCABULARIES = (
    (r".*\.model\.v\d+(m\d+)?", "Mistral's SentencePiece model of an unknown version"),
    (r".*\.tiktoken", "a tiktoken rank file"),
    (r"sentencepiece\.bpe\.model|dict\.txt", "a fairseq vocabulary"),
    (r".*\.spm|sp.*\.model", "a SentencePiece model of another family"),
    (r"rwkv_vocab.*", "an RWKV vocabulary"),
    (r"bpe\.codes", "a fastBPE list of merges"),
    (r"vocab\.json|encoder\.json", "a vocabulary without its merges.txt"),
)
_NOT_TOKENIZERS = (
    (r".*\.safetensors(\.index\.json)?|.*\.(bin|pth?|ckpt|onnx|npz|h5|msgpack)", "model weights"),
    (r".*\.jinja2?|chat_template\.json", "a chat template"),
    (r".*config\.json|params\.json|special_tokens_map\.json|added_tokens\.json", "a config"),
    (r".*\.(zip|gz|tgz|tar|xz|zst|bz2|7z|nemo|llamafile)", "an archive"),
    (r".*\.py", "Python code"),
    (r".*\.html?", "a web page"),
)


class Loader(NamedTuple):
    # The files that it needs. The first is the main one, which `read` is given.
    files: tuple[str, ...]
    # From the main file and the tokenizer config, to the pipeline and that config with any
    # defaults filled in.
    read: Callable[[Path, Config], tuple[Pipeline, Config]]
    # It also reads a file of any other name that matches this, if the user names that file.
    other_names: str | None = None


def _read_tokenizer_json(file: Path, config: Config) -> tuple[Pipeline, Config]:
    try:
        return parse_pipeline(read_text(file), str(file)), config
    except LoadError:
        _refuse_by_kind(str(file), file.name)
        _refuse_renamed(file)
        raise


def _refuse_renamed(file: Path) -> None:
    """A file is taken for a `tokenizer.json` if no other row knows its name."""
    with open_ranges(file) as read:
        start = read(0, 4096)
    if tiktoken_files.holds_ranks(file):
        kind, name = "tiktoken rank file", "tiktoken.model"
    elif b'"default_vocab_size"' in start or b'"token_bytes"' in start:
        kind, name = "tekken file", mistral_files.TEKKEN
    elif b'"regular_tokens"' in start or b'"word_split"' in start:
        kind, name = "Grok tokenizer", "tokenizer.tok.json"
    else:
        return
    raise LoadError(f"{file} is a {kind}, not a tokenizer.json. Rename it to {name}.")


def _read_model_file(file: Path, config: Config) -> tuple[Pipeline, Config]:
    if tiktoken_files.holds_ranks(file):
        return tiktoken_files.read_rank_file(file, config)
    return older_files.read_sentencepiece_model(file, config)


def _versioned(version: str) -> Loader:
    read = mistral_files.read_versioned_sentencepiece
    return Loader((f"tokenizer.model.{version}",), read, rf".*\.model\.{version}")


_TOKENIZER_JSON = Loader(("tokenizer.json",), _read_tokenizer_json)
# A folder is read by the first row whose files it has.
LOADERS = (
    _TOKENIZER_JSON,
    Loader((mistral_files.TEKKEN,), mistral_files.read_tekken, r".*tekken.*\.json"),
    *map(_versioned, ("v7m1", "v7", "v3", "v2", "v1")),
    Loader(("tiktoken.model",), tiktoken_files.read_rank_file, r".*\.tiktoken"),
    Loader(("tokenizer.tok.json",), tiktoken_files.read_grok, r".*\.tok\.json"),
    Loader(("tokenizer.model",), _read_model_file, r".*\.model"),
    Loader(("spiece.model",), older_files.read_sentencepiece_model),
    Loader(("vocab.json", "merges.txt"), older_files.read_vocab_and_merges),
    Loader(("vocab.txt",), older_files.read_wordpiece_vocab),
)


def vocabulary_files(names: Collection[str]) -> tuple[str, ...]:
    """Which of a folder's files hold the vocabulary, the main one first. Empty if none does."""
    for loader in LOADERS:
        if all(name in names for name in loader.files):
            return loader.files
    gguf = layout.only_gguf_model(names)
    return (gguf,) if gguf else ()


def loader_for(file: Path) -> Loader:
    """A file that no row claims is taken for a `tokenizer.json` under another name."""
    by_name = [loader for loader in LOADERS if file.name in loader.files]
    by_pattern = [loader for loader in LOADERS if re.fullmatch(loader.other_names or "", file.name)]
    return [*by_name, *by_pattern, _TOKENIZER_JSON][0]


def main_file(file: Path) -> Path:
    """A user may name any of a loader's files, such as merges.txt."""
    files = loader_for(file).files
    return file.with_name(files[0]) if file.name in files else file


def _refuse_by_kind(path: str, name: str) -> None:
    """For a file that did not load: raises if its name shows that it is something else."""
    if kind := _kind(name, _UNREAD_VOCABULARIES):
        raise LoadError(f"{path} is {kind}, which tokenlane does not read. {_CONVERT}")
    if kind := _kind(name, _NOT_TOKENIZERS):
        raise LoadError(f"{path} is {kind}, not a tokenizer. {_PASS_THE_FOLDER}")


def refuse_unread_vocabulary(origin: str, names: Iterable[str]) -> None:
    """For a model with no file that loads: raises if it has a vocabulary of another kind."""
    for name in sorted(names):
        if kind := _kind(name, _UNREAD_VOCABULARIES):
            raise LoadError(
                f"{origin} has its tokens in {name}, {kind}, which tokenlane does not read "
                f"by itself. {_CONVERT}"
            )


def _kind(name: str, rows: Iterable[tuple[str, str]]) -> str | None:
    return next((kind for pattern, kind in rows if re.fullmatch(pattern, name, re.I)), None)
