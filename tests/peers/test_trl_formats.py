"""The calls of TRL's templates, read back with the table of formats and without it."""

import importlib.util
from pathlib import Path

import pytest

from tests import internals
from tests.reply.replies import with_marker_tokens
from tests.reply.round_trip import renderer_for
from tests.reply.test_derived_formats import comes_back

pytestmark = pytest.mark.peers


def writes_calls(path):
    traits = internals.chat_format(renderer_for(path, with_marker_tokens())).traits
    return traits.written and traits.tools and traits.tool_calls


@pytest.mark.parametrize(("is_hidden", "share"), [(False, 0.96), (True, 0.9)])
def test_nearly_all_come_back(monkeypatch, is_hidden, share):
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    served = [path for path in folder.glob("*.jinja") if "training" not in path.stem]
    templates = list(filter(writes_calls, served))
    if is_hidden:
        internals.hide_known_formats(monkeypatch)
    missed = [path.stem for path in templates if not comes_back(path, with_marker_tokens())]
    assert len(templates) > 50
    assert len(missed) <= (1 - share) * len(templates), missed
