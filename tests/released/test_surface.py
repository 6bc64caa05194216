"""A program that follows the latest release's manual finds all that it names.

What is gone or has changed counts as broken, unless the changelog's upgrade steps name it.
"""

import json

import pytest

from tests.released import surface
from tests.released.samples import HERE, MODEL, RELEASES
from tests.serving import serve

# The manual does not show how to call these classes, since a program only gets them from us.
MADE_BY_US = ("Example", "Matcher", "ModelReport", "Prompt", "Tokenizer")


def released(name):
    return json.loads((HERE / RELEASES[-1] / f"{name}.json").read_text())


def without_upgrade_step(names):
    changelog = (HERE.parent.parent / "CHANGELOG.md").read_text()
    steps = changelog.partition("### Upgrading")[2].partition("\n#")[0]
    return [name for name in names if f"`{name}`" not in steps]


def breaks(old, new):
    """The parameters of a function on which a call that used to work would now go wrong."""
    by_name = {name: (at, kind, default) for at, (name, kind, default) in enumerate(new)}
    for at, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            continue
        if name not in by_name:
            yield f"{name} is gone"
            continue
        new_at, new_kind, new_default = by_name[name]
        if kind != "KEYWORD_ONLY" and (new_at, new_kind) != (at, kind):
            yield f"{name} has moved"
        if default is not None and new_default != default:
            yield f"{name} has the default {new_default}, not {default}"
    old_names = [name for name, _, _ in old]
    for name, kind, default in new:
        if name not in old_names and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


def test_each_name_is_there_and_takes_the_calls_that_it_took():
    old, new = released("library"), surface.library()
    faults = {name: list(breaks(old[name] or [], new.get(name) or [])) for name in old}
    broken = [name for name in old if name not in new or (faults[name] and name not in MADE_BY_US)]
    assert not {name: faults[name] for name in without_upgrade_step(broken)}


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        ([], "a is gone"),
        ([["b", "POSITIONAL_OR_KEYWORD", "0"], ["a", "POSITIONAL_OR_KEYWORD", "1"]], "a has moved"),
        ([["a", "POSITIONAL_OR_KEYWORD", "2"]], "a has the default 2, not 1"),
        (
            [["a", "POSITIONAL_OR_KEYWORD", "1"], ["b", "KEYWORD_ONLY", None]],
            "b is new and required",
        ),
    ],
)
def test_each_kind_of_break_is_seen(new, fault):
    assert list(breaks([["a", "POSITIONAL_OR_KEYWORD", "1"]], new)) == [fault]


def test_each_command_takes_the_flags_that_it_took():
    old, new = released("commands"), surface.commands()
    changed = [name.split()[-1] for name in old if new.get(name) != old[name]]
    assert not without_upgrade_step(changed)


def test_each_route_takes_the_fields_that_it_took():
    with serve(MODEL) as server:
        new = surface.routes(server)
    old = released("routes")
    gone = [route.split()[1] for route in old if route not in new]
    gone += [name for route in old.keys() & new.keys() for name in {*old[route]} - {*new[route]}]
    assert not without_upgrade_step(gone)
