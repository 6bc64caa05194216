"""The Dockerfile, and the example of several pairs behind HAProxy."""

import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest

from tests.engines.replay import ReplayEngine, event, events
from tests.engines.serving import QUESTION, eventually, free_port
from tests.proxies import running
from tests.serving import serve
from tests.support import folder, load

pytestmark = pytest.mark.full
ROOT = Path(__file__).parent.parent
NAMES = ("one", "two", "three")
CONVERSATIONS = [f"conversation-{number}" for number in range(24)]


def build(root):
    """Run the Dockerfile's steps with `root` in place of /app, and give the image's settings."""
    image = {"ENV": {}}
    for line in (ROOT / "Dockerfile").read_text().replace("/app", str(root)).splitlines():
        step, _, rest = line.partition(" ")
        if step == "WORKDIR":
            os.chdir(rest)
        elif step == "COPY":
            *sources, target = rest.split()
            for source in sources:
                assert f"!{source}" in (ROOT / ".dockerignore").read_text().split()
                (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(
                    ROOT / source, target
                )
        elif step == "RUN":
            subprocess.run(rest, shell=True, check=True)
        elif step == "ENV":
            image["ENV"].update([rest.split("=", 1)])
        elif step in ("ENTRYPOINT", "CMD"):
            image[step] = json.loads(rest)
        else:
            assert step in ("", "#", "FROM", "USER", "EXPOSE")
    return image


@pytest.mark.slow
def test_the_dockerfiles_steps_give_a_server(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    image = build(tmp_path)
    port = free_port()
    # A test listens only on loopback.
    assert image["ENV"].pop("TOKENLANE_HOST") == "0.0.0.0"
    given = {"TOKENLANE_PORT": str(port), "TOKENLANE_API_KEY": "sesame"}
    for name, value in (image["ENV"] | given).items():
        monkeypatch.setenv(name, value)
    with running(port, *image["ENTRYPOINT"], *image["CMD"]) as server:
        options = {"headers": {"x-api-key": "sesame"}, "timeout": 60}
        answer = httpx.post(f"{server.url}/tokenize", json={"prompt": "Hello"}, **options).json()
    assert answer["tokens"] == load("smollm2").encode("Hello")


@pytest.fixture
def site(monkeypatch):
    """Three pairs, each of which answers with its name, and the proxy before them."""
    with ExitStack() as stack:
        pairs = {}
        for number, name in enumerate(NAMES, 1):
            engine = stack.enter_context(ReplayEngine(load("smollm2")))
            engine.says(name)
            flags = ("--engine", "vllm", "--engine-url", engine.url)
            server = stack.enter_context(serve(folder("smollm2"), *flags))
            monkeypatch.setenv(f"PAIR{number}", server.base_url.netloc.decode())
            pairs[name] = SimpleNamespace(engine=engine, server=server)
        port = free_port()
        monkeypatch.setenv("LISTEN", f"127.0.0.1:{port}")
        proxy = stack.enter_context(running(port, "haproxy", "-f", ROOT / "examples/haproxy.cfg"))
        client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="none", max_retries=0)
        yield SimpleNamespace(pairs=pairs, client=client, url=proxy.url)


def ask(site, conversation, header="x-session-id", **options):
    headers = {header: conversation} if conversation else {}
    create = site.client.chat.completions.create
    return create(model="", messages=QUESTION, extra_headers=headers, **options)


def pair_of(site, conversation, **options):
    return ask(site, conversation, **options).choices[0].message.content


def test_a_conversation_stays_on_one_pair(site):
    homes = [pair_of(site, conversation) for conversation in CONVERSATIONS]
    assert set(homes) == set(NAMES)
    for header in ("x-session-id", "x-claude-code-session-id", "session-id"):
        assert [pair_of(site, each, header=header) for each in CONVERSATIONS] == homes
    assert {pair_of(site, None) for _ in range(30)} == set(NAMES)


def test_an_episode_stays_on_one_pair_even_while_its_engine_is_down(site):
    with httpx.Client(base_url=f"{site.url}/episodes") as proxy:
        homes = {}
        for name in CONVERSATIONS:
            proxy.put(f"/{name}").raise_for_status()
            messages = list(QUESTION)
            for turn in range(3):
                request = {"json": {"messages": messages}, "headers": {"x-session-id": str(turn)}}
                answer = proxy.post(f"/{name}/v1/chat/completions", **request).json()
                messages += [answer["choices"][0]["message"], *QUESTION]
            homes[name] = messages[1]["content"]
        assert set(homes.values()) == set(NAMES)
        site.pairs["one"].engine.die()
        eventually(lambda: "one" not in {pair_of(site, None) for _ in range(9)})
        for name in CONVERSATIONS:
            [sequence] = proxy.get(f"/{name}").json()["sequences"]
            assert len(sequence["turns"]) == 3
            assert proxy.delete(f"/{name}").status_code == 200


@pytest.mark.parametrize("lost", ["engine", "both"])
def test_losing_a_pair_under_load_fails_only_its_streams(site, lost):
    homes = {conversation: pair_of(site, conversation) for conversation in CONVERSATIONS}
    is_lost = threading.Event()

    def reply(ids, body):
        """A request with a seed stays in flight until the pair is lost."""
        yield event(ids[:1])
        while body["seed"] and not is_lost.is_set():
            yield 0.05
        yield from events(ids[1:])

    for name, pair in site.pairs.items():
        pair.engine.script = partial(reply, pair.engine.says(name))
    streams = {each: ask(site, each, stream=True, seed=1) for each in CONVERSATIONS}
    answers, is_over = [], threading.Event()

    def keep_asking():
        for conversation in CONVERSATIONS * 200:
            if is_over.is_set():
                return
            answers.append((conversation, pair_of(site, conversation)))

    with ThreadPoolExecutor(4) as threads:
        askers = [threads.submit(keep_asking) for _ in range(4)]
        try:
            eventually(lambda: len(answers) > 20)
            if lost == "both":
                site.pairs["one"].server.process.kill()
            site.pairs["one"].engine.die()
            is_lost.set()
            count = len(answers)
            eventually(lambda: len(answers) > count + 100 or any(each.done() for each in askers))
            for conversation, stream in streams.items():
                if homes[conversation] == "one":
                    check_fails_clearly(stream, lost)
                else:
                    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
                    assert text == homes[conversation]
        finally:
            is_over.set()
    for asker in askers:
        asker.result()
    assert all(name == homes[each] for each, name in answers if homes[each] != "one")
    assert {pair_of(site, each) for each in CONVERSATIONS} == {"two", "three"}


def check_fails_clearly(stream, lost):
    """tokenlane names its lost engine. If it is lost too, the client sees that the body is cut."""
    with pytest.raises(Exception, match="to vllm" if lost == "engine" else "incomplete|Connection"):
        list(stream)
