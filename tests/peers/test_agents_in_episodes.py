"""Codex and Claude Code as they come, each inside an episode, with no network but loopback."""

import json
import os
import subprocess
import sys
import tempfile

import pytest

from tests.api import agent
from tests.engines.replay import ReplayEngine
from tests.peers import test_agent_programs as programs
from tests.peers.isolated import LOOPBACK_ONLY
from tests.serving import ROOT, serve
from tests.support import folder, load

pytestmark = pytest.mark.peers


def compact_call(tool, key, command):
    """A call as no template would write it again."""
    call = json.dumps({"name": tool, "arguments": {key: command}}, separators=(",", ":"))
    return "<tool_call>\n" + call.replace("+", "\\u002b") + "\n</tool_call>"


def run_inside(name, keep_history):
    """Prints the program's answer, its episode, and what the engine got and said."""
    with (
        ReplayEngine(load("qwen3"), context=40960) as engine,
        tempfile.TemporaryDirectory() as home,
    ):
        flags = ("--engine", "vllm", "--engine-url", engine.url, "--served-model-name", "m")
        with serve(folder("qwen3"), *flags) as server:
            server.put("/episodes/run", json={"keep_history": keep_history}).raise_for_status()
            url = str(server.base_url.join("/episodes/run"))
            command, settings, tool, key = getattr(programs, name)(url)
            turns = [
                agent.thinks(f"Step {n}.") + "Wait.\n" + compact_call(tool, key, f"expr {n} + 7000")
                for n in (1, 2)
            ]
            turns.append(agent.ANSWER)
            agent.play(engine, turns)
            done = subprocess.run(
                command,
                env={"HOME": home, "PATH": os.environ["PATH"], **settings},
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                text=True,
                timeout=200,
            )
            episode = server.get("/episodes/run").json()
    prompts = [body["prompt"] for body in engine.bodies]
    print(json.dumps({"answer": done.stdout, "prompts": prompts, "turns": turns, **episode}))


@pytest.mark.parametrize("mode", ["default", "keep_history"])
@pytest.mark.parametrize("name", ["codex", "claude"])
def test_two_commands_and_an_answer_are_one_sequence(name, mode):
    decode = load("qwen3").decode
    command = [*LOOPBACK_ONLY, sys.executable, "-m", __name__, name, mode]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True)
    result = json.loads(done.stdout)
    assert result["answer"].strip() == agent.ANSWER
    sequences = result["sequences"]
    prompts = [each["token_ids"][: turn["start"]] for each in sequences for turn in each["turns"]]
    assert sorted(prompts) == sorted(result["prompts"])
    # A program may also ask for a title, with no tools.
    working = [each for each in sequences if "<tools>" in decode(each["token_ids"])]
    trained = [
        decode([i for i, mask in zip(each["token_ids"], each["mask"], strict=True) if mask])
        for each in working
    ]
    assert "".join(trained) == "".join(f"{turn}<|im_end|>" for turn in result["turns"])
    assert "7002" in decode(working[-1]["token_ids"])
    assert [each["fork"]["cause"] for each in working[1:]] == []


if __name__ == "__main__":
    run_inside(sys.argv[1], sys.argv[2] == "keep_history")
