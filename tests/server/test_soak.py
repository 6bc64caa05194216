import json
import random
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.chat.helpers import says
from tests.serving import serve
from tests.support import folder, load
from tokenlane import Renderer

pytestmark = pytest.mark.slow
CHAT = "/v1/chat/completions/render"
BAD = [b"{", b'{"messages": [{"role": 1}]}', b'{"prompt": "\\ud83e"}', b"[" * 9999, b"\xff"]


def abandon(server, body, sent):
    head = b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
    with socket.create_connection((server.base_url.host, server.base_url.port), 30) as client:
        client.sendall(head + body[:sent])


def test_mixed_load_gives_no_500_no_wrong_id_and_flat_memory():
    tok = load("smollm2", "tokenizers")
    cold = Renderer(tok, cache_bytes=0)
    huge = "The lamp, 20480 ways. " * 45_000
    huge_body, huge_ids = json.dumps({"prompt": huge}).encode(), tok.encode(huge)

    def one(number):
        pick = random.Random(number).random()
        if number % 250 == 0:
            assert server.post("/tokenize", content=huge_body).json()["tokens"] == huge_ids
        elif number % 250 == 125:
            abandon(server, huge_body, len(huge_body))
        elif pick < 0.1:
            abandon(server, huge_body, int(pick * 1e6))
        elif pick < 0.3:
            assert server.post(CHAT, content=BAD[number % len(BAD)]).status_code == 400
        else:
            chat = [says("system", "Be brief."), says("user", f"{number} <|im_end|> {pick} " * 9)]
            ids = server.post(CHAT, json={"messages": chat}).json()["token_ids"]
            assert ids == cold.render(chat).ids

    resident = []
    with serve(folder("smollm2"), "--segment-cache-mib", "1") as server:
        for start in range(0, 6000, 1000):
            with ThreadPoolExecutor(16) as threads:
                list(threads.map(one, range(start, start + 1000)))
            resident.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
        assert 'status="500"' not in server.get("/metrics").text
        assert "Traceback" not in server.log.read_text()
    # A leak of the abandoned bodies alone would add 45 MiB in the last five rounds.
    assert min(resident[-2:]) < max(resident[:2]) + 20, resident


def test_schemathesis_finds_no_500_and_no_answer_outside_the_document(qwen3, tmp_path):
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{qwen3.base_url}/openapi.json"),
        *("--checks", checks, "--phases", "fuzzing", "--max-examples", "60", "--seed", "1"),
        *("--suppress-health-check", "all"),
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout[-6000:]
    metrics = qwen3.get("/metrics").text
    accepted = set(re.findall(r'requests_total{.*path="(.*?)",status="200"', metrics))
    refused = set(re.findall(r'requests_total{.*path="(.*?)",status="400"', metrics))
    assert "/tokenize" in refused
    assert len(accepted & refused) >= 3, accepted
