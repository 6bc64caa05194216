"""Who may start a server, and whom it answers."""

import re
import socket

import pytest

from tests.cli.command import call
from tests.engines.serving import replayed
from tests.serving import serve
from tests.support import folder
from tokenlane import InvalidInput
from tokenlane.server.access import listening_address
from tokenlane.server.settings import HttpSettings

KEY = {"authorization": "Bearer sesame"}
VARIABLES = ("TOKENLANE_API_KEY", "VLLM_API_KEY")
BODY = b'{"prompt": "a"}'
# This machine does not have the address, so even a server that tried could not listen on it.
ELSEWHERE = "192.0.2.1"


@pytest.fixture(scope="module")
def keyed():
    flags = ("--api-key", "sesame", "--allowed-origins", "https://Page.test/")
    with serve(folder("gpt2"), *flags) as server:
        yield server


def refusal(*flags):
    done = call("serve", folder("gpt2"), *flags)
    assert done.returncode == 1
    return done.stderr.decode()


@pytest.mark.parametrize("key", ["", " \t", "sesame\n"])
@pytest.mark.parametrize("source", ["--api-key", *VARIABLES])
def test_a_key_that_no_client_could_send_stops_the_start(monkeypatch, source, key):
    for name in VARIABLES:
        monkeypatch.setenv(name, key if name == source else "barley")
    flags = ["--api-key", "barley", source, key] if source == "--api-key" else []
    message = refusal("--host", ELSEWHERE, *flags)
    assert re.search(f"{source} (is empty|begins or ends)", message)
    assert "sesame" not in message


def test_a_program_cannot_give_an_empty_key_either():
    with pytest.raises(InvalidInput, match="empty"):
        HttpSettings(api_keys=("",))


@pytest.mark.parametrize(
    ("flags", "variables", "key"),
    [([], VARIABLES[1:], "VLLM_API_KEY"), ([], VARIABLES, VARIABLES[0]), (["a"], VARIABLES, "a")],
)
def test_the_flag_wins_over_our_variable_and_ours_over_vllms(monkeypatch, flags, variables, key):
    served = []
    monkeypatch.setattr("tokenlane.server.supervisor.serve", lambda parts, _: served.append(parts))
    for name in variables:
        monkeypatch.setenv(name, name)
    call("serve", folder("gpt2"), *(f"--api-key={each}" for each in flags))
    assert served[0].http.api_keys == (key,)


def address_of(host, **settings):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return listening_address(HttpSettings(host=host, **settings), family)[0]


@pytest.mark.parametrize("host", ["0.0.0.0", "", "0", "::", "::ffff:0.0.0.0", ELSEWHERE])
def test_an_address_beyond_loopback_needs_a_key_or_the_flag(host):
    with pytest.raises(InvalidInput, match="--allow-unauthenticated"):
        address_of(host)
    assert address_of(host, api_keys=("a",)) == address_of(host, allow_unauthenticated=True)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.1.2.3", "localhost", "::1", "::ffff:127.0.0.1"])
def test_loopback_needs_neither(host):
    assert address_of(host)


def test_a_name_counts_as_the_address_that_it_has(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (ELSEWHERE, 8000))])
    with pytest.raises(InvalidInput, match="no key"):
        address_of("localhost")


@pytest.mark.parametrize("count", [1, 2])
def test_the_command_does_not_start_open(monkeypatch, count):
    monkeypatch.setenv("TOKENLANE_HOST", ELSEWHERE)
    assert "there is no key" in refusal("--api-server-count", count)


def status(server, path="/tokenize", method="POST", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers["content-type"] = "text/plain"
    return server.request(method, path, content=BODY, headers=headers).status_code


@pytest.mark.parametrize("rebinds", [False, True])
def test_every_route_refuses_a_page_of_another_site(smollm2, keyed, rebinds):
    paths = smollm2.get("/openapi.json").json()["paths"]
    del paths["/static/{name}"]
    assert {"/", "/page/send", "/v1/chat/completions", "/metrics"} <= paths.keys()
    for server in (smollm2, keyed):
        site = f"other.test:{server.base_url.port}"
        headers = {"origin": f"http://{site}", "authorization": "Bearer none"}
        headers |= {"host": site, "sec_fetch_site": "same-origin"} if rebinds else {}
        for path, methods in paths.items():
            for method in methods:
                assert status(server, path, method.upper(), **headers) == 403, path


@pytest.mark.parametrize(
    "origin",
    [
        *("null", "", "http://127.0.0.1:1", "http://localhost", "chrome-extension://localhost"),
        *("http://127.0.0.1.other.test:PORT", "http://localhost:PORT@other.test", "http://[:PORT"),
    ],
)
def test_an_origin_that_only_looks_like_the_servers_is_refused(smollm2, origin):
    assert status(smollm2, origin=origin.replace("PORT", str(smollm2.base_url.port))) == 403


def test_the_servers_own_page_on_loopback_is_served(smollm2):
    for name in ("127.0.0.1", "localhost", "[::1]"):
        assert status(smollm2, origin=f"http://{name}:{smollm2.base_url.port}") == 200
        # As through a tunnel, and through a proxy that changes the host.
        assert status(smollm2, origin=f"http://{name}:81", host=f"{name}:81") == 200
        assert status(smollm2, origin=f"http://{name}:81", sec_fetch_site="same-origin") == 200


def test_a_key_lets_any_origin_in_and_an_allowed_origin_still_needs_it(keyed):
    assert status(keyed, origin="https://other.test", **KEY) == 200
    assert status(keyed, origin="https://page.test") == 401
    assert status(keyed, "/health", "GET", origin="https://page.test") == 200
    preflight = {"method": "OPTIONS", "access_control_request_method": "POST"}
    assert status(keyed, origin="https://page.test", **preflight) == 200
    assert status(keyed, origin="https://other.test", **preflight) == 403


def test_the_refusal_has_the_protocols_shape(smollm2):
    answer = smollm2.post("/v1/messages", content=BODY, headers={"origin": "https://other.test"})
    assert answer.json()["error"]["type"] == "permission_error"
    assert "--allowed-origins" in answer.text


def test_a_site_that_points_its_name_here_reads_nothing(smollm2, keyed):
    for path in ("/v1/models", "/tokenizer_info"):
        assert status(smollm2, path, "GET", host="other.test:8000") == 403
        assert status(keyed, path, "GET", host="other.test:8000", **KEY) == 200
    for host in ("tokenlane", "host.docker.internal:8000", "10.0.0.1", "[::1]:1"):
        assert status(smollm2, "/v1/models", "GET", host=host) == 200


def test_an_open_server_answers_under_any_name_but_not_to_any_page():
    with replayed("smollm2", "--allow-unauthenticated") as front:
        assert status(front.server, "/v1/models", "GET", host="llm.test") == 200
        headers = {"host": "llm.test", "origin": "http://llm.test"}
        assert status(front.server, "/v1/completions", **headers) == 403
        assert not front.engine.bodies
