"""What a model is, from its small files alone, so that a loader can choose before it loads."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenlane import stored
from tokenlane.diagnosis.abilities import ABILITIES, find_abilities
from tokenlane.errors import InvalidInput, LoadError
from tokenlane.model.added_tokens import listed_tokens
from tokenlane.model.files import Folder
from tokenlane.model.gguf.header import read_metadata
from tokenlane.model.gguf.load import gguf_info, load_gguf
from tokenlane.model.info import ModelInfo, read_info
from tokenlane.model.load import holds_gguf, locate, no_vocabulary, read_model, tokenizer_config
from tokenlane.model.modalities import Evidence, folder_modalities, gguf_modalities
from tokenlane.tokenizer.checks import check_list, check_text

MODALITIES = ("text", "image", "video", "audio")


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    """What `inspect_model` found. None means that the files do not say."""

    name: str
    modalities: frozenset[str]
    # For each modality, what shows it. Under "text", also what rules the others out.
    evidence: Mapping[str, tuple[str, ...]]
    context_length: int | None
    end_ids: frozenset[int]
    # Of "system", "developer", "tools", "parallel_tool_calls", "reasoning" and "images".
    template_supports: frozenset[str] | None
    reply_format: str | None
    # Why the tokenizer or the template cannot be used. The rest of the report still holds.
    problems: tuple[str, ...]
    # For each of "chat", "tools" and "images" that does not work, the reason and what to pass.
    # It is None only in a report that was pickled before there was such a field.
    cannot: Mapping[str, str] | None = None
    # The name of tokenlane's own template, if that is used because the model has none.
    built_in_template: str | None = None

    __reduce__ = stored.reduce

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, in a stable order."""
        supports = self.template_supports
        return {
            **vars(self),
            "modalities": list(self.evidence),
            "evidence": {modality: list(signs) for modality, signs in self.evidence.items()},
            "end_ids": sorted(self.end_ids),
            "template_supports": None if supports is None else sorted(supports),
            "problems": list(self.problems),
            "cannot": self.cannot,
            "built_in_template": self.built_in_template,
        }


def inspect_model(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    modalities: Iterable[str] | None = None,
) -> ModelReport:
    """Look at a hub id, a folder or a file. `modalities` overrides what the files say."""
    name = os.fspath(source) if isinstance(source, os.PathLike) else source
    check_text(name, "source")
    override = None if modalities is None else _override(modalities)
    folder, file = locate(name, revision, inspecting=True)
    problems: list[str] = []
    if file and holds_gguf(file):
        metadata = read_metadata(file)
        found = override or gguf_modalities(file, metadata, folder)
        try:
            info, _ = load_gguf(name, metadata)
        except LoadError as error:
            info = gguf_info(name, metadata)
            problems = [str(error)]
    else:
        info = _folder_info(name, folder, file, problems)
        found = override or folder_modalities(folder)
    found["text"] = found["text"] or ["every language model takes text"]
    abilities = find_abilities(info, has_image_encoder="image" in found)
    cannot = abilities.cannot
    if problems:
        cannot = dict.fromkeys(ABILITIES, "Its tokenizer cannot be loaded.") | cannot
    return ModelReport(
        name=name,
        modalities=frozenset(found),
        evidence={modality: tuple(found[modality]) for modality in MODALITIES if modality in found},
        context_length=info.context_length,
        end_ids=frozenset(info.end_ids),
        template_supports=abilities.template_supports,
        reply_format=abilities.reply_format.name if abilities.reply_format else None,
        problems=(*problems, *abilities.problems),
        cannot=cannot,
        built_in_template=info.built_in_template,
    )


def _override(modalities: Iterable[str]) -> Evidence:
    chosen = check_list(modalities, "modalities", "strings")
    if unknown := [modality for modality in chosen if modality not in MODALITIES]:
        raise InvalidInput(
            f"There is no modality {unknown[0]!r:.40}. Use any of {', '.join(MODALITIES)}.",
            param="modalities",
        )
    return {modality: ["set by the caller"] for modality in ("text", *chosen)}


def _folder_info(name: str, folder: Folder, file: Path | None, problems: list[str]) -> ModelInfo:
    has_config = folder.has(folder.config_name())
    if file and file.name != folder.config_name():
        try:
            return read_model(name, file).info
        except LoadError as error:
            if not has_config:
                raise
            problems.append(str(error))
    elif not has_config:
        raise LoadError(f"{name} has no config.json and no tokenizer. Name a model's folder.")
    elif file is None:
        problems.append(str(no_vocabulary(name, folder)))
    config = tokenizer_config(folder)
    return read_info(name, folder, config, listed_tokens(config))
