"""Ray listens on every interface and looks for outside addresses, so it gets only loopback."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import folder

# The new process namespace ends, with all that Ray started in it, when its first process does.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]


@pytest.mark.full
@pytest.mark.timeout(700)
def test_ray_pools_inside_a_loopback_only_namespace(pytestconfig):
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs Ray")
    command = [*UNSHARE, "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("this machine allows no network namespace, and Ray must not run outside one")
    # Ray's socket paths must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {"HOME": home, "RAY_TMPDIR": home, "HF_HUB_OFFLINE": "1"}
        settings |= {"RAY_USAGE_STATS_ENABLED": "0", "MODEL": str(folder("smollm2"))}
        # Ray starts a dozen interpreters, which should not each compile it again.
        settings |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{home}/bytecode"}
        done = subprocess.run(
            [*command, sys.executable, "-m", "tests.pool.ray_cases"],
            cwd=pytestconfig.rootpath,
            env={k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | settings,
            timeout=600,
        )
    assert done.returncode == 0
