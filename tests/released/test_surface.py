"""A program that was written against release 37c3bcb finds all that it names."""

import json

from tests.released import surface
from tests.released.samples import HERE, MODEL
from tests.serving import serve


def released(name):
    return json.loads((HERE / f"{name}.json").read_text())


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
    assert not old.keys() - new.keys()
    faults = [
        f"{name}: {fault}"
        for name, parameters in old.items()
        for fault in breaks(parameters or [], new[name] or [])
    ]
    assert not faults


def test_each_command_takes_the_flags_that_it_took():
    old, new = released("commands"), surface.commands()
    assert {name: new.get(name) for name in old} == old


def test_each_route_takes_the_fields_that_it_took():
    with serve(MODEL) as server:
        new = surface.routes(server)
    old = released("routes")
    assert not old.keys() - new.keys()
    assert not [(route, name) for route in old for name in old[route] if name not in new[route]]
