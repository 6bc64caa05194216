"""lm-evaluation-harness on a small task of our own, through tokenlane and on the weights alone."""

import json
import subprocess
import sys

import pytest

from tests.peers.isolated import with_weights
from tests.serving import serve
from tests.support import HUB

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Oslo", "Paris", "a 🦉"], "answer": 1},
    {"text": "One, two, three,", "choices": ["four", "eleven thousand"], "answer": 0},
    {"text": "Snow is", "choices": ["purple", "loud", "white"], "answer": 2},
]


def evaluate(folder, name, kind, arguments):
    """The log-likelihood of each choice, and whether it is the model's greedy text."""
    command = [sys.executable, "-m", "lm_eval", "--model", kind, "--model_args", arguments]
    command += ["--tasks", "facts", "--include_path", folder, "--device", "cpu"]
    subprocess.run([*command, "--log_samples", "--output_path", folder / name], check=True)
    [samples] = (folder / name).rglob("samples_*.jsonl")
    rows = map(json.loads, samples.read_text().splitlines())
    answers = [answer for row in rows for answer in row["filtered_resps"]]
    return [float(score) for score, _ in answers], [is_greedy for _, is_greedy in answers]


def test_likelihoods_equal_those_of_the_harness_own_backend(tmp_path, monkeypatch):
    model = with_weights(HUB["smollm2"])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    (tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "facts.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "facts.yaml").write_text(json.dumps(task))
    with serve(model, "--engine", "local") as server:
        url = server.base_url.join("/v1/completions")
        ours = evaluate(tmp_path, "ours", "local-completions", f"model={model},base_url={url}")
    own = evaluate(tmp_path, "own", "hf", f"pretrained={model},dtype=float32")
    assert len(ours[0]) == 8
    assert ours[0] == pytest.approx(own[0], abs=1e-3)
    assert ours[1] == own[1]
