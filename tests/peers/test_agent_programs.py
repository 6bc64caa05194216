"""Codex and Claude Code as they come, against a scripted engine, with no network but loopback."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.api import agent
from tests.chat.test_images import picture
from tests.engines.replay import ReplayEngine, event
from tests.peers.isolated import ENVS, LOOPBACK_ONLY
from tests.serving import serve
from tests.support import folder, load

pytestmark = pytest.mark.peers
PROGRAMS = ENVS / "agent-programs/node_modules/.bin"
# Codex offers its patches and its tool search only to a model whose name it knows.
MODEL = {"codex": "gpt-5.5", "claude": "m"}
TASK = "Name the bird of this wood."
SUBAGENTS_ANSWER = "It is a tawny owl."
SUMMARY = "So far we have counted to 7001."
PDF = b"%PDF-1.4\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n"
PATCH = '*** Begin Patch\n*** Add File: owl.txt\n+"Hoot"\n*** End Patch\n'


class Session:
    """One program with a private home. The engine gives the agent the `turns` in order."""

    def __init__(self, name, url, engine, home):
        self.name, self.url, self.engine, self.home = name, url, engine, Path(home)
        self.turns, self.prompts, self.answers = [], [], []
        engine.script = self._reply

    def says(self, text, *turns, options=()):
        self.turns = list(turns)
        command, settings = getattr(self, f"_{self.name}")(text, options)
        done = subprocess.run(
            command,
            env={"HOME": str(self.home), "PATH": os.environ["PATH"], **settings},
            cwd=self.home,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            timeout=100,
        )
        self.answers.append(done.stdout.strip())

    def shell(self, command):
        if self.name == "codex":
            return agent.call("exec_command", cmd=command)
        return agent.call("Bash", command=command)

    def _codex(self, text, options):
        provider = f'{{name="tokenlane", base_url="{self.url}/v1"}}'
        flags = ["-c", "model_provider=tokenlane", "-c", f"model_providers.tokenlane={provider}"]
        # The namespace is the sandbox here, and Codex cannot make its own inside it.
        flags += ["--skip-git-repo-check", "--sandbox", "danger-full-access"]
        return [PROGRAMS / "codex", "exec", "-m", MODEL["codex"], *flags, *options, text], {}

    def _claude(self, text, options):
        settings = {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_AUTH_TOKEN": "none",
            "ANTHROPIC_MODEL": MODEL["claude"],
            "ENABLE_TOOL_SEARCH": "force",
        }
        return [PROGRAMS / "claude", "-p", text, *options, "--allowedTools", "Bash"], settings

    def _reply(self, body):
        tok = load("qwen3")
        prompt = tok.decode(body["prompt"])
        last_user = prompt.rpartition("<|im_start|>user\n")[2]
        if re.search("CONTEXT CHECKPOINT|detailed summary", last_user):
            turn = SUMMARY
        elif TASK in prompt and "<tool_response>" not in prompt:
            turn = SUBAGENTS_ANSWER
        elif "<tools>" not in prompt:
            turn = "A title"
        else:
            self.prompts.append(prompt)
            turn = self.turns.pop(0) if self.turns else agent.ANSWER
            turn = turn(prompt) if callable(turn) else turn
        return [event(tok.encode(f"{turn}<|im_end|>"), "stop")]


def commands(session):
    turns = [agent.thinks(f"Step {n}.") + session.shell(f"expr {n} + 7000") for n in (1, 2)]
    session.says("Go", *turns)


def unreadable_file(session):
    (session.home / "owl.pdf").write_bytes(PDF)
    (session.home / "owl.png").write_bytes(picture())
    if session.name == "codex":
        session.says("Go", agent.call("view_image", path=str(session.home / "owl.png")))
        session.says("Say hi", options=["resume", "--last"])
    else:
        paths = [str(session.home / name) for name in ("owl.pdf", "owl.png")]
        session.says("Go", *[agent.call("Read", file_path=path) for path in paths])
        session.says("Say hi", options=["--continue"])


def tool_search(session):
    if session.name == "codex":
        search = agent.call("tool_search", query="get_goal")
        session.says("Go", search, agent.call("goals__get_goal"))
    else:
        search = agent.call("ToolSearch", query="select:CronList")
        session.says("Go", search, agent.call("CronList"))


def subagent(session):
    if session.name == "claude":
        options = {"description": "Birds", "prompt": TASK, "run_in_background": False}
        session.says("Go", agent.call("Agent", **options))
        return

    def wait(prompt):
        return agent.call("wait_agent", targets=re.findall(r'"agent_id": ?"(.+?)"', prompt))

    search = agent.call("tool_search", query="spawn_agent wait_agent")
    session.says("Go", search, agent.call("spawn_agent", message=TASK), wait)


def compaction(session):
    turn = session.shell("expr 1 + 7000")
    if session.name == "codex":
        session.says("Go", turn, options=["-c", "model_auto_compact_token_limit=1000"])
    else:
        session.says("Go", turn)
        session.says("/compact", options=["--continue"])
        session.says("Go on", options=["--continue"])


def patch(session):
    session.says("Go", agent.call("apply_patch", input=PATCH), session.shell("cat owl.txt"))


def run_inside(name, scenario):
    """Prints the program's answers, and each prompt that the engine got for the main agent."""
    with (
        ReplayEngine(load("qwen3"), context=40960) as engine,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
    ):
        flags = ("--engine", "vllm", "--engine-url", engine.url, "--served-model-name", MODEL[name])
        with serve(folder("qwen3"), *flags) as server:
            session = Session(name, str(server.base_url), engine, home)
            globals()[scenario](session)
    print(json.dumps({"answers": session.answers, "prompts": session.prompts}))


def prompts_of(name, scenario):
    folder("qwen3")  # This skips without the data.
    module = ["-m", "tests.peers.test_agent_programs", name, scenario.__name__]
    command = [*LOOPBACK_ONLY, sys.executable, *module]
    done = subprocess.run(command, cwd=Path(ENVS).parent, stdout=subprocess.PIPE, check=True)
    result = json.loads(done.stdout)
    assert result["answers"][0] == result["answers"][-1] == agent.ANSWER
    return result["prompts"]


def last_result(prompt):
    return prompt.rpartition("<tool_response>")[2].partition("</tool_response>")[0]


each_program = pytest.mark.parametrize("name", ["codex", "claude"])


@each_program
def test_it_runs_two_commands_and_each_prompt_extends_the_last(name):
    first, second, last = prompts_of(name, commands)
    assert "7001" in second
    assert "7002" in last
    assert "Step 2." in last
    assert "x-anthropic-billing-header" not in last
    assert last.startswith(first)


@pytest.mark.parametrize(
    ("name", "kinds"), [("codex", ["image"]), ("claude", ["document", "image"])]
)
def test_it_goes_on_after_a_file_that_the_model_cannot_read(name, kinds):
    last = prompts_of(name, unreadable_file)[-1]
    assert "Say hi" in last
    assert re.findall(r"\[Left out: (\w+)", last) == kinds


@pytest.mark.parametrize(
    ("name", "tool", "result"),
    [("codex", "goals__get_goal", "goal"), ("claude", "CronList", "No sch")],
)
def test_it_calls_a_tool_that_it_found_and_the_prompt_only_grows(name, tool, result):
    first, second, last = prompts_of(name, tool_search)
    assert f'"name": "{tool}"' not in first
    assert f'"name": "{tool}"' in last_result(second)
    assert result in last_result(last)
    assert last.startswith(first)


@each_program
def test_it_hears_from_its_subagent(name):
    assert SUBAGENTS_ANSWER in last_result(prompts_of(name, subagent)[-1])


@each_program
def test_it_goes_on_from_a_summary(name):
    last = prompts_of(name, compaction)[-1]
    assert SUMMARY in last


def test_codex_applies_a_patch_that_is_under_its_grammar():
    assert '"Hoot"' in last_result(prompts_of("codex", patch)[-1])


if __name__ == "__main__":
    run_inside(*sys.argv[1:])
