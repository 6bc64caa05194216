"""Codex and Claude Code as they come, each inside an episode, with no network but loopback."""

import json
import subprocess
import sys
import tempfile

import pytest

from tests.api import agent
from tests.engines.replay import ReplayEngine
from tests.peers.isolated import LOOPBACK_ONLY
from tests.peers.test_agent_programs import MODEL, Session, compaction, subagent
from tests.serving import ROOT, serve
from tests.support import folder, load

pytestmark = [pytest.mark.peers, pytest.mark.parametrize("name", ["codex", "claude"])]


def commands(session):
    """The calls are written as no template would write them again."""
    calls = [session.shell(f"expr {n} + 7000") for n in (1, 2)]
    calls = [call.replace('": ', '":').replace("+", "\\u002b") for call in calls]
    session.says("Go", *[agent.thinks("Count.") + "Wait.\n" + call for call in calls])


SCENARIOS = {each.__name__: each for each in (commands, subagent, compaction)}


def run_inside(name, scenario, mode):
    """Prints the program's answers, its episode, and each prompt that the engine got."""
    with (
        ReplayEngine(load("qwen3"), context=40960) as engine,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
    ):
        flags = ("--engine", "vllm", "--engine-url", engine.url, "--served-model-name", MODEL[name])
        with serve(folder("qwen3"), *flags) as server:
            server.put("/episodes/run", json={"keep_history": mode == "kept"}).raise_for_status()
            session = Session(name, str(server.base_url.join("/episodes/run")), engine, home)
            SCENARIOS[scenario](session)
            episode = server.get("/episodes/run").json()
    prompts = [body["prompt"] for body in engine.bodies]
    print(json.dumps({"answers": session.answers, "prompts": prompts, **episode}))


def sequences_of(name, scenario, mode):
    """Those with tools, since a program may also ask for a title. Each reply is in one of all."""
    decode = load("qwen3").decode
    command = [*LOOPBACK_ONLY, sys.executable, "-m", __name__, name, scenario, mode]
    result = json.loads(
        subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    )
    assert result["answers"][-1] == agent.ANSWER
    sequences = result["sequences"]
    prompts = [each["token_ids"][: turn["start"]] for each in sequences for turn in each["turns"]]
    assert sorted(prompts) == sorted(result["prompts"])
    return [each for each in sequences if "<tools>" in decode(each["token_ids"])]


@pytest.mark.parametrize("mode", ["default", "kept"])
def test_two_commands_and_an_answer_are_one_sequence(name, mode):
    [sequence] = sequences_of(name, "commands", mode)
    decode = load("qwen3").decode
    pairs = zip(sequence["token_ids"], sequence["mask"], strict=True)
    assert decode([token_id for token_id, mask in pairs if mask]).count("\\u002b 7000") == 2
    assert len(sequence["turns"]) == 3
    assert "7002" in decode(sequence["token_ids"])


@pytest.mark.parametrize("scenario", ["subagent", "compaction"])
def test_a_subagent_and_a_compaction_are_branches(name, scenario):
    _, *others = sequences_of(name, scenario, "kept")
    assert {each["fork"]["cause"] for each in others} & {"new_conversation", "edit"}


if __name__ == "__main__":
    run_inside(*sys.argv[1:])
