"""Each code sample of the manual runs, and prints what the page says.

A page's samples run in order, in one scratch folder:

- `python` blocks share their variables. A comment after a `print` is what it must print.
- In a `console` block, what follows each `$ ` command is its output. A `sh` block must succeed.
- `...` in an output stands for any text, and `MODEL` in a command for a small model.
- `tokenlane serve` has its flags checked. It is started once a sample uses its address, with the
  `local` engine in place of one that is another program.
- `make` is only asked whether it knows the target, and `make chat` stands for its server.
- `claude` runs only in one test, which has no network but loopback.
"""

import doctest
import importlib.util
import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import pytest
import typer

import tokenlane
from tests.peers.isolated import LOOPBACK_ONLY
from tests.peers.test_agent_programs import PROGRAMS
from tests.serving import serve
from tests.support import HUB, needs_transformers
from tokenlane import cli

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
ADDRESS = "127.0.0.1:8000"
# The programs that a sample may run here.
RUN = {"tokenlane", "curl", "cat", "echo", "printf", "head", "python"}
# These install or start other software. The tests of the package and of the peers do the same.
TESTED_ELSEWHERE = {"pip", "git", "cd", "docker"}
TESTED_ELSEWHERE |= {"vllm", "sglang", "llama-server", "lm_eval", "claude", "codex"}
# A sample that holds one of these words runs only where the package is installed.
HEAVY = {
    "import mlx_lm": "mlx_lm",
    "from trl": "trl",
    "import torch": "torch",
    'engine="local"': "torch",
    "python examples/": "torch",
}
LOCAL_ENGINE = [HUB["smollm2"], "--engine", "local"]


def samples(page):
    return re.findall(r"^```(python|sh|console)\n(.*?)^```", page.read_text(), re.M | re.S)


def runs():
    """A page that needs a heavy package has a second run, in the suite that has that package."""
    for page in filter(samples, PAGES):
        name = str(page.relative_to(ROOT))
        code = "".join(code for _, code in samples(page))
        yield pytest.param(page, "transformers", id=name)
        has_an_engine = ADDRESS in code and ("--engine" in code or "make chat" in code)
        if has_an_engine or "python examples/" in code or "import torch" in code:
            yield pytest.param(page, "torch", id=f"{name}-torch", marks=pytest.mark.full)
        for package in ("mlx_lm", "trl"):
            if package in code:
                yield pytest.param(page, package, id=f"{name}-{package}", marks=pytest.mark.peers)


def commands(language, code):
    """Each command of a block, with the output that it must give."""
    if language == "console":
        return re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", code, re.M)
    # A command goes on after a backslash, inside single quotes, and through a here-document.
    pattern = r"^(?!#)(?:.*<<'END'\n(?s:.*?)^END|(?:\\\n| #.*|'[^']*'|[^\n])+)"
    return [(command, "...") for command in re.findall(pattern, code, re.M)]


def is_installed(package):
    return importlib.util.find_spec(package) is not None


def can_run(code):
    return all(is_installed(package) for words, package in HEAVY.items() if words in code)


def assert_shows(output, expected, sample):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    is_same = doctest.OutputChecker().check_output(expected, output, flags)
    assert is_same, f"{sample}\n--- should show:\n{expected}\n--- but shows:\n{output}"


class Reader:
    """Someone who follows a page from top to bottom."""

    def __init__(self, cleanup, also_runs):
        self._cleanup = cleanup
        self._also_runs = also_runs
        self._variables = {"__name__": "__main__"}
        self._serve_command = [HUB["smollm2"]]
        self._address = None

    def run_python(self, code):
        if not can_run(code) or (code := self._addressed(code)) is None:
            return
        comments = re.findall(r"^ *print\(.*?(?:\)  # (.*))?$", code, re.M)
        with redirect_stdout(io.StringIO()) as output:
            exec(code, self._variables)
        if comments:
            assert_shows(output.getvalue(), "\n".join(c or "..." for c in comments) + "\n", code)

    def run_command(self, command, expected):
        command = re.sub(r"(?<![\w=])MODEL\b", HUB["smollm2"], command)
        words = shlex.split(command.replace("\\\n", " ").split("<<")[0], comments=True)
        words = [word for word in words if not re.match(r"[A-Z_]+=|export$|&$", word)]
        if not words or words[0] in TESTED_ELSEWHERE - self._also_runs:
            return
        if words[:2] == ["python", "-m"]:
            return
        if words[0] == "make":
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
            if words[1] == "chat":
                self._serve_command = LOCAL_ENGINE
                self._address = None
        elif words[:2] == ["tokenlane", "serve"]:
            typer.main.get_command(cli.app).commands["serve"].make_context("serve", words[2:])
            self._serve_command = words[2:]
            self._address = None
        else:
            assert words[0] in RUN | self._also_runs, f"Add {words[0]} to RUN or TESTED_ELSEWHERE."
            if can_run(command) and (command := self._addressed(command)) is not None:
                self._run_in_a_shell(command, expected)

    def _run_in_a_shell(self, command, expected):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command],
            env=os.environ | {"PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=240,
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}"
        assert_shows(done.stdout, expected, command)

    def _addressed(self, code):
        """The sample with the address of a running server, or None if that needs torch."""
        if ADDRESS not in code:
            return code
        if self._address is None:
            command = self._serve_command
            if "--engine" in command:
                if not is_installed("torch"):
                    return None
                if "local" not in command:
                    command = LOCAL_ENGINE
            server = self._cleanup.enter_context(serve(*command))
            self._address = server.base_url.netloc.decode()
        return code.replace(ADDRESS, self._address)


def follow(page, also_runs=frozenset()):
    with ExitStack() as cleanup:
        reader = Reader(cleanup, also_runs)
        for language, code in samples(page):
            if language == "python":
                reader.run_python(code)
            else:
                for command, expected in commands(language, code):
                    reader.run_command(command, expected)


@needs_transformers
@pytest.mark.parametrize(("page", "package"), list(runs()))
def test_samples_run_and_show_what_the_page_says(page, package, tmp_path, monkeypatch):
    assert is_installed(package), "The samples that need it would be passed over."
    monkeypatch.chdir(tmp_path)
    for name in ("README.md", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    follow(page)


@pytest.mark.parametrize(
    "sample",
    [
        "```python\nprint(1 + 1)  # 3\n```",
        "```console\n$ echo 2\n3\n```",
        "```sh\ncat /no/such/file\n```",
    ],
)
def test_a_wrong_sample_is_noticed(sample, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(sample)
    with pytest.raises(AssertionError, match=r"should show|No such file"):
        follow(page)


@pytest.mark.peers
def test_claude_code_answers_as_the_readme_says(tmp_path):
    from huggingface_hub import constants, snapshot_download

    assert is_installed("torch")
    snapshot_download(HUB["smollm2"], allow_patterns=["*.json", "model.safetensors"])
    settings = {
        "HOME": tmp_path,
        "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}",
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": ROOT,
        "CLAUDE_CODE_EXTRA_BODY": '{"temperature": 0}',
    }
    code = "from tests.test_manual import ROOT, follow; follow(ROOT / 'README.md', {'claude'})"
    command = [*LOOPBACK_ONLY, sys.executable, "-c", code]
    subprocess.run(command, env=settings, cwd=tmp_path, check=True)


def test_every_page_is_in_the_sites_menu():
    menu = set(re.findall(r'"([\w/-]+\.md)"', (ROOT / "zensical.toml").read_text()))
    assert menu == {str(page.relative_to(ROOT)) for page in PAGES}


def test_every_public_name_is_in_the_api_reference():
    listed = re.findall(r"^::: tokenlane\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(tokenlane.__all__)
