"""The server on each local pool, and in several processes."""

import base64
import io
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from PIL import Image

from tests.pool.jobs import is_gone
from tests.pool.test_failures import BROKEN, break_workers
from tests.serving import serve
from tests.support import folder, load
from tokenlane import Renderer

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
PROCESSES = ("--tokenizer-pool-type", "process")


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def fail_to_serve(*flags):
    command = [sys.executable, "-m", "tokenlane", "serve", folder("gpt2"), "--port", "0", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    return done.stderr


def chat_with_image(side):
    Image.new("RGB", (side, 300)).save(png := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.mark.extended
def test_worker_processes_render_images_and_keep_errors_whole():
    chats = [chat_with_image(100 * i) for i in range(1, 9)]
    with (
        serve(folder("smolvlm"), *PROCESSES, "--renderer-num-workers", "2") as server,
        ThreadPoolExecutor(8) as threads,
    ):
        answers = threads.map(lambda chat: server.post("/tokenize", json={"messages": chat}), chats)
        expected = [Renderer(load("smolvlm")).render(chat).ids for chat in chats]
        assert [answer.json()["tokens"] for answer in answers] == expected
        error = server.post("/detokenize", json={"tokens": [10**8]}).json()["error"]
        assert (error["code"], error["param"]) == (400, "tokens")
        assert server.metric("tokenlane_pool_workers") == 2
        assert server.metric("tokenlane_segment_cache_max_bytes") == 2 * 256 * 2**20


@pytest.mark.extended
def test_health_and_metrics_follow_a_workers_death_and_recovery(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with serve(folder("smollm2"), *PROCESSES, "--tokenizer-pool-size", "1") as server:
        tokens = server.post("/tokenize", json=CHAT).json()["tokens"]
        misses = server.metric("tokenlane_segment_cache_misses_total")
        name, text, cause = BROKEN["import"]
        break_workers(monkeypatch, tmp_path, name, text)
        [worker] = psutil.Process(server.process.pid).children()
        worker.kill()
        wait_for(lambda: cause in server.log.read_text())
        health = server.get("/health")
        assert (health.status_code, cause in health.text) == (503, False)
        assert "/health fails" in server.log.read_text()
        assert server.post("/tokenize", json=CHAT).status_code == 503
        assert server.metric("tokenlane_pool_workers") == 0
        (tmp_path / name).unlink()
        wait_for(lambda: server.get("/health").status_code == 200)
        assert server.post("/tokenize", json=CHAT).json()["tokens"] == tokens
        assert server.metric("tokenlane_pool_workers_lost_total") == 1
        assert server.metric("tokenlane_segment_cache_misses_total") == 2 * misses > 0


@pytest.mark.extended
def test_several_servers_share_a_port_sum_their_metrics_and_are_replaced():
    with serve(folder("gpt2"), "--api-server-count", "2") as server:
        server.headers["Connection"] = "close"
        members = psutil.Process(server.process.pid).children()
        for resting in members:
            resting.suspend()
            try:
                wait_for(lambda resting=resting: resting.status() == psutil.STATUS_STOPPED)
                answer = server.post("/tokenize", json={"prompt": "Hello world"})
            finally:
                resting.resume()
            assert answer.json()["tokens"] == [15496, 995]
        assert server.metric("tokenlane_prompt_tokens_total") == 4
        assert server.metric("tokenlane_requests_in_flight") == 0
        members[0].kill()
        wait_for(lambda: "is replaced" in server.log.read_text())
        wait_for(lambda: server.metric("tokenlane_api_servers") == 2)
        assert server.metric("tokenlane_prompt_tokens_total") == 4
        members = psutil.Process(server.process.pid).children()
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert all(map(is_gone, members))
        assert "Traceback" not in server.log.read_text()
        with pytest.raises(httpx.ConnectError):
            server.get("/health")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([*PROCESSES, "--tokenizer-pool-extra-config", "{}"], "is for Ray"),
        (["--tokenizer-pool-extra-config", "[1]"], "must be a JSON object"),
        ([*PROCESSES, "--tokenizer-pool-start-timeout", "0.001"], "not ready in 0.001 seconds"),
        (
            [*PROCESSES, "--tokenizer-pool-start-timeout", "0.001", "--api-server-count", "2"],
            "not ready in 0.001 seconds",
        ),
    ],
)
def test_a_pool_that_cannot_start_ends_the_server_with_one_line(flags, cause):
    assert cause in fail_to_serve(*flags)


def test_actor_options_imply_ray_and_a_broken_ray_is_named(monkeypatch, tmp_path):
    break_workers(monkeypatch, tmp_path, "ray.py", "raise ImportError('bad _raylet')")
    assert "bad _raylet" in fail_to_serve("--tokenizer-pool-extra-config", '{"runtime_env": {}}')
