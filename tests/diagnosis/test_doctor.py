import json
import os

import pytest

from tests.cli.command import run
from tests.diagnosis.models import findings
from tests.model.writers import tiny_folder
from tests.pool.test_failures import BROKEN, break_workers
from tests.support import folder, load, needs_transformers


def test_a_sound_installation_passes(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['transformers'] = None")
    done = run("doctor", "gpt2", "--json", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    found = {finding["topic"]: finding for finding in json.loads(done.stdout)}
    assert done.returncode == 0
    assert {found[topic]["level"] for topic in ("conflicts", "thread pool", "process pool")} == {
        "ok"
    }
    assert found["backend"]["text"].startswith(f"{load('gpt2').backend}, because")


def test_a_conflict_and_a_missing_model_each_get_a_mend(monkeypatch, tmp_path):
    (tmp_path / "jinja2-2.0.dist-info").mkdir()
    (tmp_path / "jinja2-2.0.dist-info/METADATA").write_text("Name: jinja2\nVersion: 2.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = findings(tmp_path)
    assert found["conflicts"].level == found["model"].level == "problem"
    assert "2.0 is installed" in found["conflicts"].text
    assert found["conflicts"].mend.startswith('pip install "jinja2')
    assert "tokenizer.json" in found["model"].mend


@pytest.mark.parametrize(
    ("name", "version"), [("uvicorn", "0.35.0"), ("uvicorn", "0.99.0"), ("msgspec", "0.20.0")]
)
def test_a_dependency_outside_the_declared_range_is_a_problem(monkeypatch, tmp_path, name, version):
    (info := tmp_path / f"{name}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    finding = findings(tmp_path)["conflicts"]
    assert finding.level == "problem"
    assert finding.text.startswith(f"tokenlane needs {name}")
    assert f"{version} is installed" in finding.text


def test_a_pool_that_cannot_start_is_a_problem(monkeypatch, tmp_path):
    name, text, cause = BROKEN["import"]
    break_workers(monkeypatch, tmp_path, name, text)
    finding = findings(folder("gpt2"), "--tokenizer-pool-type", "process")["process pool"]
    assert finding.level == "problem"
    assert cause in finding.text


@needs_transformers
def test_ids_that_differ_in_transformers_are_shown():
    assert "'a  1'" in findings(folder("smollm2"))["transformers"].text
    assert findings(folder("gpt2"))["transformers"].text.startswith("It gives the ids")


def test_without_transformers_nothing_is_compared(monkeypatch):
    monkeypatch.setattr("tokenlane.diagnosis.doctor.version_of", {"tokenizers": "1.0"}.get)
    finding = findings(folder("gpt2"))["transformers"]
    assert (finding.level, finding.text) == ("ok", "Not compared: transformers is not installed.")


def test_it_says_what_the_model_can_do(monkeypatch, tmp_path):
    monkeypatch.setattr("tokenlane.diagnosis.doctor.version_of", {"tokenizers": "1.0"}.get)
    bare = findings(tiny_folder(tmp_path))
    assert (bare["chat"].level, bare["images"].level) == ("warning", "ok")
    assert "--chat-template" in bare["chat"].mend
    config = {"model_type": "deepseek_v4", "vision_config": {"depth": 2}}
    found = findings(tiny_folder(tmp_path, {"config.json": config}))
    assert found["chat"].text == "It can chat, with the built-in template deepseek_v4."
    assert (found["tools"].level, found["images"].level) == ("ok", "warning")
    assert (
        findings(tiny_folder(tmp_path, {"chat_template.jinja": "{% if"}))["template"].level
        == "problem"
    )
