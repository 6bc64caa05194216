"""Chat templates of our own, for models whose makers ship Python in place of Jinja.

A template's source is a line that sets each of its settings, and then its files. It is then treated
like any model's template. The words in a prompt are the makers', as their models were trained on
them.
"""

import json
from pathlib import Path
from typing import NamedTuple

from tokenlane.model.files import Config

# A loader may name a template under this key of the tokenizer config: {"name": ..., settings}.
KEY = "built_in_template"


class _Recipe(NamedTuple):
    files: tuple[str, ...]
    settings: Config


def _mistral(file: str, **settings: object) -> _Recipe:
    return _Recipe(("mistral_turn", file), settings)


def _llama(header_start: str, header_end: str, turn_end: str) -> _Recipe:
    return _Recipe(("llama",), {"header": [header_start, header_end], "turn_end": turn_end})


_NAMED_CALLS = {"before_arguments": "[ARGS]", "results_in_order": True}
_RECIPES = {
    "deepseek_v32": _Recipe(("dsml", "deepseek_v32"), {}),
    "deepseek_v4": _Recipe(("dsml", "deepseek_v4"), {}),
    "deepseek_v41": _Recipe(("dsml", "deepseek_v4"), {"system_marker": "<｜System｜>"}),
    "grok": _Recipe(("grok",), {}),
    "kimi_k3": _Recipe(("kimi_k3",), {}),
    "llama_3": _llama("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    "llama_4": _llama("<|header_start|>", "<|header_end|>", "<|eot|>"),
    "mistral_v1": _mistral("mistral_v1", version=1),
    "mistral_v2": _mistral("mistral_v2", version=2, results_as_json=True),
    "mistral_v3": _mistral("mistral_v2", version=3, results_as_json=True),
    "mistral_v7": _mistral("mistral_v2", version=7),
    "mistral_v11": _mistral("mistral_v2", version=11, **_NAMED_CALLS),
    "mistral_v13": _mistral("mistral_v2", version=13, **_NAMED_CALLS),
    "mistral_v15": _mistral("mistral_v2", version=15, **_NAMED_CALLS),
}
# These families are known by the model type in config.json.
_BY_MODEL_TYPE = {
    "deepseek_v32": "deepseek_v32",
    "deepseek_v4": "deepseek_v4",
    "deepseek_v41": "deepseek_v41",
    "kimi_k3": "kimi_k3",
    "kimi_k31": "kimi_k3",
}


def find_template(config: Config, tokenizer_config: Config) -> tuple[str, str] | None:
    """The name and the source of a model's built-in template, if it has one."""
    chosen = tokenizer_config.get(KEY)
    if not isinstance(chosen, dict):
        chosen = {"name": _BY_MODEL_TYPE.get(str(config.get("model_type")))}
    settings = dict(chosen)
    name = str(settings.pop("name", None))
    if name not in _RECIPES:
        return None
    recipe = _RECIPES[name]
    lines = [
        f"{{%- set {key} = {json.dumps(value, ensure_ascii=False)} -%}}\n"
        for key, value in (recipe.settings | settings).items()
    ]
    files = [Path(__file__).with_name(f"{file}.jinja").read_text("utf-8") for file in recipe.files]
    return name, "".join(lines + files)
