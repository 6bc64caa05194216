"""A line as `vllm serve` takes it, rewritten as the plain one that Typer takes.

vLLM's forms are `--max_model_len`, `--no-flag`, several values after one flag, `--flag.key value`
for a part of a JSON object, `--model`, and `--config` with a YAML file.
"""

import json
import re
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from typer.core import TyperOption

from tokenlane.cli.vllm_flags import VLLM_FLAGS, where_they_belong
from tokenlane.errors import InvalidInput
from tokenlane.generation.settings import read_count
from tokenlane.model.files import read_text

_IS_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=|$)").match
_SWITCH_VALUES = ("true", "false")
_OPPOSITES = {"--no-": "--", "--disable-": "--enable-", "--enable-": "--disable-"}


class Line(NamedTuple):
    arguments: list[str]
    # The switches that the line turns off, which no variable may turn on again.
    turned_off: list[TyperOption]


class _Given(NamedTuple):
    """One flag, by its first name. A switch has the one value "true" or "false"."""

    name: str
    values: list[str]
    # The path to a part of a JSON object, as in `--flag.key.inner`.
    keys: Sequence[str] = ()


def read_line(words: Sequence[str], options: Sequence[TyperOption]) -> Line:
    flags = _Flags(options)
    given, models = flags.split(words)
    for config in [each for each in given if each.name == "--config"]:
        replaced = {each.name for each in given if not each.keys}
        in_file = flags.from_file(config.values[0])
        given = [each for each in in_file if each.name not in replaced] + given
    flags.check(given)

    by_name: dict[str, list[_Given]] = {}
    for each in given:
        by_name.setdefault(each.name, []).append(each)
    line = Line([], [])
    for option in options:
        if repeats := by_name.get(option.opts[0]):
            _add(line, option, repeats)
    if "--model" in by_name and not models:
        models = by_name["--model"][-1].values
    line.arguments.extend(["--", *models])
    return line


class _Flags:
    """All the names that a line may have: ours, and those of vLLM's front end."""

    def __init__(self, options: Sequence[TyperOption]) -> None:
        self._first_names = {name: option.opts[0] for option in options for name in option.opts}
        self._first_names |= {name: name for name in (*VLLM_FLAGS, "--model", "--config")}
        self._switches = {option.opts[0] for option in options if option.is_flag}
        self._switches |= {name for name, flag in VLLM_FLAGS.items() if not flag.takes_value}
        self._lists = {option.opts[0] for option in options if option.multiple}

    def split(self, words: Sequence[str]) -> tuple[list[_Given], list[str]]:
        """The flags, and the words that belong to none."""
        given: list[_Given] = []
        models: list[str] = []
        names_model = any(word.partition("=")[0] in ("--model", "--config") for word in words)
        rest = deque(words)
        while rest:
            word = rest.popleft()
            if word == "--":
                return given, [*models, *rest]
            if not _IS_FLAG(word):
                models.append(word)
                continue
            spelled, has_value, value = word.partition("=")
            name, keys, is_negated = self._resolve(spelled)
            if has_value:
                values = [value]
            elif name in self._switches:
                values = ["true"]
            elif name not in self._first_names:
                values = list(_until_next_flag(rest))
            elif not rest or rest[0].partition("=")[0] in self._first_names:
                values = []
            else:
                values = [rest.popleft()]
                # Until the model has been named, the next word may be the model.
                if name in self._lists and (models or names_model):
                    values += _until_next_flag(rest)
            given.append(self._checked(name, values, keys, is_negated))
        return given, models

    def from_file(self, path: str) -> list[_Given]:
        given = []
        for key, value in _read_yaml(path).items():
            if value is None or value == []:
                continue
            name, keys, is_negated = self._resolve(f"--{key}")
            if name == "--config":
                raise InvalidInput(f"{path} names another config. Put all flags in one file.")
            items = value if isinstance(value, list) and name in self._lists else [value]
            given.append(self._checked(name, list(map(_as_typed, items)), keys, is_negated))
        return given

    def check(self, given: Sequence[_Given]) -> None:
        """One error names all that must change. It shows no value, which may be a secret."""
        faults = []
        for name, values, _ in given:
            if name in VLLM_FLAGS and not (values and VLLM_FLAGS[name].passes(values[0])):
                reason = VLLM_FLAGS[name].reason or "It needs a value."
                faults.append(f"{name} cannot be honoured as it is given. {reason}")
        if unknown := [each.name for each in given if each.name not in self._first_names]:
            faults.append(where_they_belong(list(dict.fromkeys(unknown)), list(self._first_names)))
        if faults:
            raise InvalidInput("\n".join(dict.fromkeys(faults)))

    def _resolve(self, spelled: str) -> tuple[str, list[str], bool]:
        """A flag's first name, the keys after it, and whether this spelling turns it off."""
        name, *keys = spelled.split(".")
        name = name.replace("_", "-")
        if name in self._first_names:
            return self._first_names[name], keys, False
        for prefix, other in _OPPOSITES.items():
            opposite = name.replace(prefix, other, 1)
            if self._first_names.get(opposite) in self._switches:
                return self._first_names[opposite], keys, True
        return name, keys, False

    def _checked(self, name: str, values: list[str], keys: list[str], is_negated: bool) -> _Given:
        if name in self._switches:
            if keys or values[0].lower() not in _SWITCH_VALUES:
                raise InvalidInput(f"{name} is a switch, so it is only true or false.")
            is_on = (values[0].lower() == "true") != is_negated
            return _Given(name, [json.dumps(is_on)])
        if not values and name in self._first_names and name not in VLLM_FLAGS:
            raise InvalidInput(f"{name} needs a value.")
        return _Given(name, values, keys)


def _until_next_flag(rest: deque[str]) -> Iterator[str]:
    while rest and rest[0] != "--" and not _IS_FLAG(rest[0]):
        yield rest.popleft()


def _read_yaml(path: str) -> dict[Any, Any]:
    import yaml

    try:
        config = yaml.safe_load(read_text(Path(path)))
    except yaml.YAMLError as error:
        # The error's own text quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        place = f" in line {mark.line + 1}" if mark else ""
        raise InvalidInput(f"--config: {path} is not valid YAML{place}.") from None
    if not isinstance(config, dict | None):
        raise InvalidInput(f"--config: {path} must map flags to values, as in `port: 8000`.")
    return config or {}


def _as_typed(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, bool | dict | list) else str(value)


def _add(line: Line, option: TyperOption, repeats: list[_Given]) -> None:
    name = option.opts[0]
    parts = [each for each in repeats if each.keys]
    values = [value for each in repeats if not each.keys for value in each.values]
    if not option.multiple and len(set(values)) > 1:
        _note_repeat(name)
        values = values[-1:]
    if parts:
        if option.metavar != "JSON":
            raise InvalidInput(f"{name} holds no JSON object, so it takes no key after a dot.")
        values = [_with_parts(name, values[0] if values else "{}", parts)]
    if not option.is_flag:
        line.arguments.extend(f"{name}={value}" for value in values)
    elif values[0] == "true":
        line.arguments.append(name)
    else:
        line.turned_off.append(option)


def _note_repeat(name: str) -> None:
    """A later flag overrides an earlier one. But whoever names two engines wants both."""
    if name == "--engine-url":
        raise InvalidInput(
            "--engine-url is given more than once, and a server has one engine. Run a tokenlane "
            "for each engine, with a proxy before them all."
        )
    print(f"{name} is given more than once, and the last one counts.", file=sys.stderr)


def _with_parts(name: str, whole: str, parts: list[_Given]) -> str:
    """A key that ends in + adds the items between its value's commas to a list."""
    try:
        root = json.loads(whole)
        for _, [value], [*outer, last] in parts:
            inner = root
            for key in outer:
                inner = inner.setdefault(key, {})
            if last.endswith("+"):
                inner.setdefault(last[:-1], []).extend(value.split(","))
            else:
                inner[last] = _json_or_text(value)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise InvalidInput(f"{name}: Its parts do not add up to one JSON object.") from None
    return json.dumps(root)


def _json_or_text(value: str) -> object:
    try:
        return json.loads(value)
    except ValueError:
        return read_count(value) or value
