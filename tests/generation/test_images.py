import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.chat.helpers import renderer, says
from tests.chat.test_images import asks, picture
from tests.support import folder
from tokenlane import InvalidInput
from tokenlane.api.image_hashes import vllm_hash
from tokenlane.generation import remote_images as images
from tokenlane.generation.settings import MediaHashes

CHAT = "/v1/chat/completions/render"


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        other_name = f"http://localhost:{self.server.server_port}/unlisted"
        target = {"/moved": "/image", "/loop": "/loop", "/away": other_name}.get(self.path)
        if self.path == "/slow":
            self.server.released.wait(10)
            return
        self.send_response(302 if target else 404 if self.path == "/missing" else 200)
        if target:
            self.send_header("location", target)
        self.end_headers()
        self.wfile.write(bytes(21 * 2**20) if self.path == "/huge" else picture())

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.seen, server.released = [], threading.Event()
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.released.set()
        server.shutdown()


def linked(host, path, name="127.0.0.1"):
    part = {"type": "image_url", "image_url": {"url": f"http://{name}:{host.server_port}{path}"}}
    return [says("user", [part])]


def test_features_give_vllms_layout(smolvlm):
    chat = [asks("a", picture(), picture((60, 30)))]
    prompt, body = (
        renderer("smolvlm").render(chat),
        smolvlm.post(CHAT, json={"messages": chat}).json(),
    )
    assert body["token_ids"] == prompt.ids
    as_in_vllm = MediaHashes(algorithm="blake3", model=str(folder("smolvlm")))
    assert body["features"] == {
        "mm_hashes": {"image": [vllm_hash(item.bytes, as_in_vllm) for item in prompt.media]},
        "mm_placeholders": {
            "image": [{"offset": m.offset, "length": m.length} for m in prompt.media]
        },
        "kwargs_data": None,
    }


def test_many_image_requests_at_once_all_succeed(smolvlm):
    body = {"messages": [asks(picture())]}
    with ThreadPoolExecutor(32) as threads:
        answers = threads.map(
            lambda _: smolvlm.post(CHAT, json=body).json()["token_ids"], range(128)
        )
        assert list(answers) == [renderer("smolvlm").render(**body).ids] * 128


@pytest.mark.parametrize("path", ["/image", "/moved"])
def test_an_image_is_fetched_from_a_listed_host(smolvlm, host, path):
    ids = smolvlm.post(CHAT, json={"messages": linked(host, path)}).json()["token_ids"]
    assert ids == renderer("smolvlm").render([asks(picture())]).ids


@pytest.mark.parametrize(
    ("path", "name", "cause"),
    [
        ("/unlisted", "localhost", "allowed-media-domains"),
        ("/unlisted", "127.0.0.1@localhost", "allowed-media-domains"),
        ("/away", "127.0.0.1", "allowed-media-domains"),
        ("/loop", "127.0.0.1", "redirects"),
        ("/huge", "127.0.0.1", "over 20 MiB"),
        ("/missing", "127.0.0.1", "404"),
    ],
)
def test_a_fetch_is_bounded(smolvlm, host, path, name, cause):
    error = smolvlm.post(CHAT, json={"messages": linked(host, path, name)}).json()["error"]
    assert (error["code"], cause in error["message"]) == (400, True)
    assert "/unlisted" not in host.seen


def test_an_earlier_image_that_cannot_be_fetched_becomes_a_note(smolvlm, host):
    chat = [*linked(host, "/missing"), *linked(host, "/image"), *linked(host, "/image")]
    response = smolvlm.post(CHAT, json={"messages": chat})
    assert response.headers["x-tokenlane-ignored-content"] == "image"
    assert len(response.json()["features"]["mm_placeholders"]["image"]) == 2


def test_a_slow_host_meets_a_deadline(host, monkeypatch):
    monkeypatch.setattr(images, "DEADLINE_SECONDS", 0.3)
    with pytest.raises(InvalidInput, match="did not arrive"):
        asyncio.run(images.inline_remote_images(linked(host, "/slow"), ("127.0.0.1",)))


def test_truncation_never_cuts_into_an_image(smolvlm):
    chat = [asks(picture(), "What is this?")]
    prompt = renderer("smolvlm").render(chat)
    [image] = prompt.media

    def keeping(count):
        body = {"messages": chat, "truncate_prompt_tokens": count, "truncation_side": "left"}
        return smolvlm.post(CHAT, json=body).json()

    assert "cut into an image" in keeping(500)["error"]["message"]
    places = keeping(len(prompt.ids) - 1)["features"]["mm_placeholders"]["image"]
    assert places == [{"offset": image.offset - 1, "length": image.length}]
    without_image = keeping(5)
    assert (without_image["token_ids"], without_image["features"]) == (prompt.ids[-5:], None)


def test_a_huge_image_is_no_run_of_text(smolvlm):
    padded = picture() + bytes(2**22)
    ids = smolvlm.post(CHAT, json={"messages": [asks(padded)]}).json()["token_ids"]
    assert ids == renderer("smolvlm").render([asks(picture())]).ids
