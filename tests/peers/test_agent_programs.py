"""Codex and Claude Code as they come, against a scripted engine, with no network but loopback."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.api import agent
from tests.engines.replay import ReplayEngine
from tests.peers.isolated import ENVS, LOOPBACK_ONLY
from tests.serving import serve
from tests.support import folder, load

pytestmark = pytest.mark.peers
PROGRAMS = ENVS / "agent-programs/node_modules/.bin"


def codex(url):
    provider = f'{{name="tokenlane", base_url="{url}/v1"}}'
    options = ["-c", "model_provider=tokenlane", "-c", f"model_providers.tokenlane={provider}"]
    # The namespace is the sandbox here, and Codex cannot make its own inside it.
    options += ["--skip-git-repo-check", "--sandbox", "danger-full-access"]
    return [PROGRAMS / "codex", "exec", "-m", "m", *options, "Go"], {}, "exec_command", "cmd"


def claude(url):
    settings = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none", "ANTHROPIC_MODEL": "m"}
    return [PROGRAMS / "claude", "-p", "Go", "--allowedTools", "Bash"], settings, "Bash", "command"


def run_inside(name):
    """Prints the program's answer, and each prompt that the engine got."""
    with (
        ReplayEngine(load("qwen3"), context=40960) as engine,
        tempfile.TemporaryDirectory() as home,
    ):
        flags = ("--engine", "vllm", "--engine-url", engine.url, "--served-model-name", "m")
        with serve(folder("qwen3"), *flags) as server:
            command, settings, tool, key = globals()[name](str(server.base_url))
            turns = [
                agent.thinks(f"Step {n}.") + agent.call(tool, **{key: f"expr {n} + 7000"})
                for n in (1, 2)
            ]
            agent.play(engine, [*turns, agent.ANSWER])
            done = subprocess.run(
                command,
                env={"HOME": home, "PATH": os.environ["PATH"], **settings},
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                text=True,
                timeout=200,
            )
    prompts = [load("qwen3").decode(body["prompt"]) for body in engine.bodies]
    print(json.dumps({"answer": done.stdout, "prompts": prompts}))


@pytest.mark.parametrize("name", ["codex", "claude"])
def test_it_runs_two_commands_and_each_prompt_extends_the_last(name):
    folder("qwen3")  # This skips without the data.
    command = [*LOOPBACK_ONLY, sys.executable, "-m", "tests.peers.test_agent_programs", name]
    done = subprocess.run(command, cwd=Path(ENVS).parent, stdout=subprocess.PIPE, check=True)
    result = json.loads(done.stdout)
    assert result["answer"].strip() == agent.ANSWER
    first, second, last = [prompt for prompt in result["prompts"] if "<tools>" in prompt]
    assert "7001" in second
    assert "7002" in last
    assert "Step 2." in last
    assert "x-anthropic-billing-header" not in last
    assert last.startswith(first)


if __name__ == "__main__":
    run_inside(sys.argv[1])
