import subprocess
import sys
import tomllib
from pathlib import Path


def test_version_flag_prints_the_projects_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    command = [sys.executable, "-m", "tokenlane", "--version"]
    assert subprocess.check_output(command, text=True) == f"tokenlane {project['version']}\n"
