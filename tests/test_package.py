import os
import subprocess
import sys
from pathlib import Path

import pytest

import tokenlane
from tests.support import folder

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    line = list(map(str, command))
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_importing_does_nothing():
    code = """if True:
        import os, sys
        before = set(sys.modules), dict(os.environ)
        import tokenlane
        assert {name.split(".")[0] for name in set(sys.modules) - before[0]} <= {
            "tokenlane", *sys.stdlib_module_names
        }
        from tokenlane import *
        import threading
        heavy = {"transformers", "torch", "tokenizers", "ray", "llguidance", "PIL", "numpy"}
        print(threading.active_count(), dict(os.environ) == before[1], heavy & set(sys.modules))
    """
    assert run(sys.executable, "-c", code) == "1 True set()\n"


def test_every_listed_name_is_there_and_no_other():
    """`released/test_surface.py` checks that no name leaves the list."""
    assert [getattr(tokenlane, name).__name__ for name in tokenlane.__all__] == tokenlane.__all__
    with pytest.raises(AttributeError):
        tokenlane.Core  # noqa: B018


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_installed_outside_the_checkout(source, tmp_path):
    uv, env = [sys.executable, "-m", "uv", "-q"], tmp_path / "env"
    if source == "wheel":
        run(*uv, "build", "--out-dir", tmp_path, ROOT)
        [package] = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"tokenlane @ git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    run(*uv, "venv", "--python", sys.executable, env)
    run(*uv, "pip", "install", "--python", env, package)
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": ""}}
    assert run(env / "bin/tokenlane", "encode", folder("gpt2"), "Hello", **outside) == "15496\n"
    [installed] = env.glob("lib/*/site-packages/tokenlane")
    assert {"py.typed", "page.html"} <= {path.name for path in installed.rglob("*")}
    assert not {"torch", "transformers"} & {path.name for path in installed.parent.iterdir()}
