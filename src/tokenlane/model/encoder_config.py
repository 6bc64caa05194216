"""What a model's sentence-transformers files say about its vectors or its scores.

No module and no setting is passed over. Each becomes a field of `EncoderConfig`, or is known to
change no result, or is named in `unknown` or `extras`, for which requests are refused.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from tokenlane.model import layout
from tokenlane.model.files import Config
from tokenlane.model.info import ModelInfo, positive_size, text_config

Task = Literal["embed", "score"]
_Size = Annotated[int, Meta(ge=1)]
_Id = Annotated[int, Meta(ge=0)]

ROUTES = {"embed": "/v1/embeddings", "score": "/v1/rerank"}
DENSE = "the module Dense"
BOTH_WAYS = "is_causal: false"
_TASKS: dict[str, Task] = {"SentenceTransformer": "embed", "CrossEncoder": "score"}
# Older files have a flag for each mode.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_OLD_NAMES = {
    "model_args": "model_kwargs",
    "config_args": "config_kwargs",
    "tokenizer_args": "processor_kwargs",
}
# For each task of a transformer, the output that it usually takes, and the name that it gives it.
_USUAL_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
# Where the files state no format, sentence-transformers takes these for signs of content in parts.
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_NEVER_IN_PARTS = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")


class Templating(Struct, frozen=True):
    """How texts go into the chat template."""

    # Whether a message's content is a list of parts, and not a string.
    in_parts: bool
    variables: Config = {}
    # Whether an input that is cut keeps what the template writes after the last text.
    keeps_ending: bool = True


class EncoderConfig(Struct, frozen=True, kw_only=True):
    # None if the files do not say. Then the engine alone decides what a vector or a score is.
    task: Task | None = None
    # What tokenlane honours on no engine, in words for an error.
    unknown: tuple[str, ...] = ()
    # What else the engine has to compute, besides the fields below, in words for an error.
    extras: tuple[str, ...] = ()
    model_type: str = ""

    # These turn a text into ids.
    prompts: dict[str, str] = msgspec.field(default_factory=lambda: {"query": "", "document": ""})
    default_prompt: str = ""
    lowercases: bool = False
    adds_special_tokens: bool = True
    templating: Templating | None = None
    max_length: int | None = None
    truncation_side: Literal["left", "right"] = "right"

    # These turn the tokens' vectors into one. Several modes are joined by "+".
    pooling: str = "mean"
    pools_prompt: bool = True
    # How many numbers the last Dense module gives.
    dense_width: int | None = None
    normalizes: bool = False
    truncate_dim: int | None = None

    # None if there is no config.json to say.
    has_token_types: bool | None = None
    # A chat model's score is the logit of the first id, less that of the second.
    answer_ids: tuple[int, int] | None = None
    # The names of torch modules: the one for the score, and the one that config.json names.
    activation: str = "Sigmoid"
    config_activation: str | None = None

    @property
    def refusal(self) -> str:
        """For a config with anything `unknown`."""
        return (
            f"This model's files have {'; '.join(self.unknown):.500}. tokenlane cannot honour "
            "that, so its results would not be sentence-transformers'."
        )


def task_of(config: Config, files: Mapping[str, str]) -> Task | None:
    """What sentence-transformers would do with a model. None for one that generates."""
    architecture = _architecture(config)
    if layout.SENTENCE_MODULES in files:
        try:
            return _TASKS[json.loads(files[layout.SENTENCE_SETTINGS])["model_type"]]
        except (LookupError, ValueError, TypeError, RecursionError):
            pass
    if architecture.endswith("ForSequenceClassification"):
        return "score"
    is_bare = architecture.endswith("Model") and "LMHead" not in architecture
    if is_bare or architecture.endswith("ForMaskedLM") or layout.SENTENCE_MODULES in files:
        return "embed"
    return None


def read_encoder_config(info: ModelInfo, *, guesses_pooling: bool) -> EncoderConfig:
    """With `guesses_pooling`, a model that has no such files gets the library's defaults."""
    task = task_of(info.config, info.sentence_files)
    has_modules = layout.SENTENCE_MODULES in info.sentence_files
    if task is None or (task == "embed" and not has_modules and not guesses_pooling):
        return EncoderConfig(has_token_types=_has_token_types(info.config))
    try:
        return _Reader(info, task).read()
    except _Unreadable as error:
        return EncoderConfig(task=task, unknown=(str(error),))


class _Unreadable(Exception):
    """A file is missing, or is not as sentence-transformers writes it."""


class _Settings:
    """A JSON object whose keys are taken one by one, so that those left over can be named."""

    def __init__(self, values: Config, file: str) -> None:
        self.left = dict(values)
        self._file = file

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        value = self.left.pop(key, None)
        try:
            return default if value is None else msgspec.convert(value, kind)
        except ValueError:
            raise _Unreadable(f"{key}: {json.dumps(value):.60} in {self._file}") from None

    def inner(self, key: str) -> "_Settings":
        return _Settings(self.take(key, Config, {}), f"{key} in {self._file}")

    def skip(self, *keys: str) -> None:
        """For settings that change no result."""
        for key in keys:
            self.left.pop(key, None)

    def skip_usual(self, key: str, *usual: object) -> None:
        if self.left.get(key) in usual:
            del self.left[key]

    def others(self) -> list[str]:
        return [
            f"{key:.60} in {self._file}" for key, value in self.left.items() if value is not None
        ]


class _Reader:
    def __init__(self, info: ModelInfo, task: Task) -> None:
        self._info = info
        self._task = task
        self._unknown: list[str] = []
        self._extras: list[str] = []
        self._transformer_task = "feature-extraction"
        model = text_config(info.config)
        newer = _Settings(model, "config.json").inner("sentence_transformers")
        older = _Settings(model, "config.json").take("sbert_ce_default_activation_function", str)
        stated = positive_size(info.tokenizer_config.get("model_max_length"))
        is_left = info.tokenizer_config.get("truncation_side") == "left"
        self._config = EncoderConfig(
            task=task,
            model_type=str(info.config.get("model_type")),
            max_length=stated,
            truncation_side="left" if is_left else "right",
            has_token_types=_has_token_types(info.config),
            activation=newer.take("activation_fn", str, older or "torch.nn.Sigmoid"),
            config_activation=older and older.rpartition(".")[2],
        )
        if model.get("is_causal") is False:
            self._extras.append(BOTH_WAYS)

    def read(self) -> EncoderConfig:
        if layout.SENTENCE_MODULES in self._info.sentence_files:
            self._read_modules()
        else:
            self._read_defaults()
        if self._transformer_task == "sequence-classification":
            self._check_one_label()
        if not self._config.activation.startswith("torch."):
            self._unknown.append(f"the activation {self._config.activation:.60}")
        return replace(
            self._config,
            activation=self._config.activation.rpartition(".")[2],
            unknown=tuple(self._unknown),
            extras=tuple(dict.fromkeys(self._extras)),
        )

    def _set(self, **fields: Any) -> None:
        self._config = replace(self._config, **fields)

    def _json(self, name: str, kind: Any) -> Any:
        if name not in self._info.sentence_files:
            raise _Unreadable(f"a module whose {name:.80} is missing")
        try:
            return msgspec.convert(json.loads(self._info.sentence_files[name]), kind)
        except (ValueError, RecursionError) as error:
            raise _Unreadable(f"a malformed {name} ({error})") from None

    def _file(self, name: str, *, is_needed: bool = False) -> _Settings:
        is_read = is_needed or name in self._info.sentence_files
        return _Settings(self._json(name, Config) if is_read else {}, name)

    def _read_defaults(self) -> None:
        if self._task == "score":
            self._transformer_task = "sequence-classification"
        if self._info.chat_templates and not self._info.built_in_template:
            self._set(templating=Templating(self._guess_parts()))

    def _read_modules(self) -> None:
        settings = self._file(layout.SENTENCE_SETTINGS)
        if self._task == "score" and "model_type" not in settings.left:
            return self._read_defaults()  # The files are an embedder's, so CrossEncoder skips them.
        self._read_settings(settings)
        modules = self._json(
            layout.SENTENCE_MODULES, Annotated[list[layout.Module], Meta(min_length=1)]
        )
        first, *rest = modules
        if first.path not in ("", "."):
            self._unknown.append(f"a first module in the folder {first.path:.60}")
        elif first.kind == "Transformer":
            self._read_transformer()
        elif first.kind == "StaticEmbedding":
            self._set(adds_special_tokens=False, max_length=None)
            self._extras.append("the module StaticEmbedding")
        else:
            self._unknown.append(f"the module {first.kind:.80}")
        if self._task == "embed":
            self._read_embedder(rest)
        else:
            self._read_reranker(rest)
        return None

    def _read_settings(self, settings: _Settings) -> None:
        if (kind := settings.take("model_type", str, "SentenceTransformer")) not in _TASKS:
            self._unknown.append(f"the model_type {kind:.60}")
        given = settings.take("prompts", dict[str, str | None], {})
        prompts = self._config.prompts | {name: text or "" for name, text in given.items()}
        default = settings.take("default_prompt_name", str)
        if default not in (None, *prompts):
            self._unknown.append(f"the default_prompt_name {default!r:.60}, but no such prompt")
        self._set(
            prompts=prompts,
            default_prompt=prompts.get(default, ""),
            truncate_dim=settings.take("truncate_dim", _Size),
            activation=settings.take("activation_fn", str, self._config.activation),
        )
        settings.skip("__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules")
        self._unknown += settings.others()

    def _read_transformer(self) -> None:
        found = (self._file(name) for name in layout.TRANSFORMER_SETTINGS)
        settings = next((each for each in found if each.left), _Settings({}, ""))
        settings.left = {_OLD_NAMES.get(key, key): value for key, value in settings.left.items()}
        self._transformer_task = settings.take("transformer_task", str, "feature-extraction")
        length = settings.take("max_seq_length", _Size, self._config.max_length)
        tokenizer = settings.inner("processor_kwargs")
        self._set(
            max_length=tokenizer.take("model_max_length", _Size, length),
            lowercases=settings.take("do_lower_case", bool, False),
        )
        tokenizer.skip("padding_side", "trust_remote_code")
        self._unknown += tokenizer.others()
        for key in ("model_kwargs", "config_kwargs"):
            for_weights = settings.inner(key)
            for_weights.skip("trust_remote_code")
            self._extras += for_weights.others()
        self._read_modalities(settings)
        self._read_processing(settings.inner("processing_kwargs"))
        settings.skip("unpad_inputs")
        self._unknown += settings.others()

    def _read_modalities(self, settings: _Settings) -> None:
        """They say whether texts pass the template, and which of the model's outputs is used."""
        modalities = settings.inner("modality_config")
        has_template = "message" in modalities.left
        used = modalities.inner("message" if has_template else "text")
        modalities.skip("text")
        self._unknown += modalities.others()
        form = used.take("format", Literal["flat", "structured", "auto"], "auto")
        if has_template:
            in_parts = self._guess_parts() if form == "auto" else form == "structured"
            self._set(templating=Templating(in_parts))
        output, name = _USUAL_OUTPUTS.get(self._transformer_task, (None, None))
        if output is None:
            self._unknown.append(f"the transformer_task {self._transformer_task:.60}")
        used.skip_usual("method", "forward")
        used.skip_usual("method_output_name", output or "")
        self._extras += used.others()
        if settings.take("module_output_name", str, name) != name:
            self._extras.append("a module_output_name of its own")

    def _read_processing(self, settings: _Settings) -> None:
        for_template = settings.inner("chat_template")
        groups = [settings.inner("common"), settings.inner("text")]
        for group in [*groups, for_template] if self._config.templating else groups:
            self._set(max_length=group.take("max_length", _Size, self._config.max_length))
            group.skip_usual("truncation", True, "longest_first")
            group.skip_usual("padding", True, "longest")
            group.skip("return_tensors", "padding_side", "pad_to_multiple_of", "logits_to_keep")
        if templating := self._config.templating:
            keeps_ending = for_template.take("restore_suffix", bool, True)
            # These are options of transformers' function, and not variables of the template.
            for key in ("chat_template", "continue_final_message", "truncation", "padding"):
                if for_template.left.pop(key, None):
                    self._unknown.append(f"{key} in processing_kwargs")
            self._set(templating=Templating(templating.in_parts, for_template.left, keeps_ending))
        settings.skip("audio", "image", "video")
        self._unknown += [name for group in [settings, *groups] for name in group.others()]

    def _read_embedder(self, modules: list[layout.Module]) -> None:
        if self._transformer_task != "feature-extraction":
            self._extras.append(f"the transformer_task {self._transformer_task:.60}")
        modules = [module for module in modules if module.kind != "Dropout"]
        if modules and modules[-1].kind == "Normalize":
            settings = self._file(modules[-1].config_file)
            if self._is_usual(settings):
                self._set(normalizes=True)
                modules.pop()
        if modules and modules[0].kind == "Pooling":
            self._read_pooling(modules.pop(0))
        else:
            self._extras.append("no Pooling as its second module")
        for module in modules:
            if module.kind == "Dense":
                self._read_dense(module)
            else:
                self._read_other(module)

    def _read_reranker(self, modules: list[layout.Module]) -> None:
        kinds = [module.kind for module in modules]
        if self._transformer_task == "text-generation" and kinds == ["LogitScore"]:
            settings = self._file(modules[0].config_file, is_needed=True)
            answers = settings.take("true_token_id", _Id), settings.take("false_token_id", _Id)
            if None in answers:
                # Engines give logprobs, from which only a difference of logits follows.
                self._extras.append("a LogitScore with one token")
            else:
                self._set(answer_ids=answers)
            settings.skip_usual("module_input_name", "causal_logits")
            self._extras += settings.others()
            return
        for module in modules:
            self._read_other(module)
        if self._transformer_task != "sequence-classification":
            self._extras.append(f"the transformer_task {self._transformer_task:.60}")

    def _read_pooling(self, module: layout.Module) -> None:
        settings = self._file(module.config_file, is_needed=True)
        flagged = [mode for key, mode in _POOLING_FLAGS.items() if settings.take(key, bool)]
        modes = settings.take("pooling_mode", str | list[str], flagged or "mean")
        self._set(
            pooling=modes if isinstance(modes, str) else "+".join(modes),
            pools_prompt=settings.take("include_prompt", bool, True),
        )
        settings.skip("embedding_dimension", "word_embedding_dimension")
        self._unknown += settings.others()

    def _read_dense(self, module: layout.Module) -> None:
        settings = self._file(module.config_file, is_needed=True)
        self._set(dense_width=settings.take("out_features", _Size))
        activation = settings.take("activation_function", str, "")
        settings.skip("in_features", "bias")
        settings.skip_usual("use_residual", False)
        is_plain = self._is_usual(settings) and activation.endswith((".Identity", ".Tanh"))
        self._extras.append(DENSE if is_plain else f"{DENSE} as {module.config_file} has it")

    def _read_other(self, module: layout.Module) -> None:
        """The library runs its own modules. Those of another package would be remote code."""
        names = self._unknown if "." in module.kind else self._extras
        names.append(f"the module {module.kind:.80}")

    def _is_usual(self, settings: _Settings) -> bool:
        """Whether a module replaces the text's vector, and has no other setting left."""
        for key in ("module_input_name", "module_output_name"):
            settings.skip_usual(key, "sentence_embedding")
        return not settings.others()

    def _check_one_label(self) -> None:
        config = _Settings(self._info.config, "config.json")
        count = len(config.take("id2label", Config, {})) or config.take("num_labels", int, 2)
        if count != 1 and _architecture(self._info.config).endswith("ForSequenceClassification"):
            self._unknown.append(f"{count} classes in place of one score")

    def _guess_parts(self) -> bool:
        template = self._info.chat_templates.get("default", "")
        has_signs = any(sign in template for sign in _SIGNS_OF_PARTS)
        return has_signs and self._config.model_type not in _NEVER_IN_PARTS


def _architecture(config: Config) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _has_token_types(config: Config) -> bool | None:
    return (positive_size(config.get("type_vocab_size")) or 1) > 1 if config else None
