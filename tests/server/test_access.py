"""Who is let in."""

import subprocess

import pytest
from serving import apart

from .wire import TINY, connect

SITE = "https://example.test"


@pytest.mark.parametrize("path", ["/", "/health", "/status", "/v1/models"])
def test_a_web_page_cannot_call_the_server_directly_or_by_rebinding(http, url, path):
    rebound = {"host": "example.test:8484", "origin": "http://example.test:8484"}
    for headers in ({"origin": SITE}, {"origin": "null"}, {"host": "example.test"}, rebound):
        for method in ("GET", "POST", "OPTIONS"):
            response = http.request(method, path, headers=headers)
            assert response.status_code == 403
            assert "access-control-allow-origin" not in response.headers
    for headers in ({"origin": url}, {"host": "localhost:8484"}, {"host": "[::1]"}):
        assert http.get(path, headers=headers).status_code == 200


def test_a_desktop_application_may_call_and_nothing_that_only_resembles_one(http):
    for origin in ("app://obsidian.md", "vscode-webview://1abc", "tauri://localhost"):
        for method in ("GET", "OPTIONS"):
            response = http.request(method, "/v1/models", headers={"origin": origin})
            assert response.is_success and response.headers["access-control-allow-origin"] == origin
    others = "https://app http://tauri.localhost https://a.test/app:// web+app://a file:// ipfs://a"
    for origin in [*others.split(), "chrome-extension://abc", "http://localhost:3000"]:
        assert http.get("/v1/models", headers={"origin": origin}).status_code == 403


def test_a_key_and_the_allowed_names_are_obeyed(serve, model):
    flags = ["--api-key", "sesame", "--allow-origin", SITE, "--allow-host", "desk.test"]
    with connect(serve(model, *TINY, *flags), host="desk.test", origin=SITE) as http:
        assert http.options("/v1/messages").headers["access-control-allow-origin"] == SITE
        assert http.get("/health").status_code == http.get("/").status_code == 200
        for path in ("/v1/models", "/api/tags", "/status", "/metrics"):
            keys = [{}, {"x-api-key": "sesam"}, {"x-api-key": "sesame"}]
            keys.append({"authorization": "Bearer sesame"})
            assert [http.get(path, headers=key).status_code for key in keys] == [401, 401, 200, 200]
        assert http.post("/v1/messages", json={}).json()["error"]["type"] == "authentication_error"


def test_another_address_needs_a_key(spillway, tmp_path):
    command = [spillway, "serve", "./absent.gguf", "--host", "0.0.0.0", "--port", "0"]
    refused = subprocess.run(command, capture_output=True, text=True, env=apart(tmp_path))
    assert refused.returncode == 2 and "--api-key" in refused.stderr


def test_a_taken_port_is_reported_before_the_model_is_opened(spillway, url):
    command = [spillway, "serve", "./absent.gguf", "--port", url.rpartition(":")[2]]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 1 and "another --port" in refused.stderr
