"""The Hub's real client, against a Hub on loopback that is busy or broken."""

import http.server
import json
import threading
import types

import pytest
from huggingface_hub import constants
from support import TINY

from autotune import BadInput
from autotune.inputs import hub
from autotune.inputs.model_config import read_model_config

HANG_UP = 0
PIPELINE = {"_class_name": "FluxPipeline"}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers = self.server.troubles.pop(0) if self.server.troubles else (200, {})
        if status == HANG_UP:
            return None
        body = json.dumps(PIPELINE if self.path.endswith("model_index.json") else TINY).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "ETag": '"1"', "X-Repo-Commit": "a" * 40, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """Answers with its `troubles` in turn, and then with the config. Our waits are only noted, in its `waits`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.troubles, server.waits = [], []
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        clock = types.SimpleNamespace(sleep=server.waits.append, monotonic=lambda: sum(server.waits))
        monkeypatch.setattr(hub, "time", clock)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [429, 500, 502, 503, 504, HANG_UP])
def test_a_passing_trouble_is_waited_out(mock_hub, status):
    mock_hub.troubles += [(status, {})] * 2
    assert read_model_config("some/model") == TINY
    assert mock_hub.waits == [1, 2]


def test_the_wait_is_as_long_as_the_hub_asks(mock_hub):
    mock_hub.troubles.append((429, {"Retry-After": 7}))
    assert read_model_config("some/model") == TINY
    assert mock_hub.waits == [7]


@pytest.mark.parametrize(
    ("status", "headers", "complaint", "waits"),
    [
        (503, {}, "busy or down.*answered 503. Try again later", [1, 2, 4, 8]),
        (429, {"Retry-After": 300}, "busy or down.*answered 429", []),
        (403, {}, "refused with 403", []),
        (401, {"X-Error-Code": "GatedRepo"}, "is gated", []),
        (401, {"X-Error-Code": "RepoNotFound"}, "Check the spelling", []),
        (404, {"X-Error-Code": "EntryNotFound"}, "Check the spelling", []),
    ],
)
def test_only_an_unknown_model_is_a_spelling_mistake(mock_hub, status, headers, complaint, waits):
    mock_hub.troubles += [(status, headers)] * 20
    with pytest.raises(BadInput, match=complaint) as refused:
        read_model_config("some/model")
    assert ("spelling" in str(refused.value)) == ("spelling" in complaint)
    assert mock_hub.waits == waits


def test_a_repository_without_a_config_is_known_by_its_other_files(mock_hub):
    mock_hub.troubles.append((404, {"X-Error-Code": "EntryNotFound"}))
    with pytest.raises(BadInput, match=r"is a diffusers model.*-- COMMAND"):
        read_model_config("some/pipeline")
