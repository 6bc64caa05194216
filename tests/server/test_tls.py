"""HTTPS, with and without certificates of clients."""

import ssl
import subprocess

import httpx
import pytest

from tests.cli.command import call
from tests.serving import serve
from tests.support import folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A certificate that signs itself, and its key. Server and client both use them."""
    place = tmp_path_factory.mktemp("tls")
    certificate, key = place / "certificate.pem", place / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    return certificate, key


@pytest.mark.extended
@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.extended)])
def test_only_a_client_with_a_certificate_is_served(files, count):
    certificate, key = files
    flags = ["--ssl-certfile", certificate, "--ssl-keyfile", key, "--api-server-count", count]
    flags += ["--ssl-ca-certs", certificate, "--ssl-cert-reqs", 2]
    tls = ssl.create_default_context(cafile=certificate)
    with serve(folder("gpt2"), *flags) as server:
        url = server.base_url.join("/tokenize")
        assert url.scheme == "https"
        for stranger in (url, url.copy_with(scheme="http")):
            with pytest.raises(httpx.TransportError):
                httpx.post(stranger, json={"prompt": "a"}, verify=tls)
        tls.load_cert_chain(certificate, key)
        with httpx.Client(verify=tls) as client:
            assert client.post(url, json={"prompt": "a"}).json()["tokens"] == [64]
            assert client.post(url, headers={"x-long": "a" * 70_000}).status_code == 431
        assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ssl-keyfile", "key.pem"], "needs --ssl-certfile"),
        (["--ssl-certfile", ""], "needs --ssl-certfile"),
        (["--ssl-certfile", "a.pem", "--ssl-cert-reqs", 2], "needs --ssl-ca-certs"),
        (["--ssl-certfile", __file__], "Cannot set up TLS"),
    ],
)
def test_half_a_setup_of_tls_stops_the_start(flags, words):
    done = call("serve", folder("gpt2"), "--port", 0, *flags)
    assert done.returncode == 1
    assert words in done.stderr.decode()
