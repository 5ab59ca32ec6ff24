import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpufleet.cli.main import main
from gpufleet.targets.models import library
from tests.preflight.world import llama_70b_fp8
from tests.running import Operator

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    """Serves org/model as a hub does. `before` may answer a request in its place."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.before = llama_70b_fp8(), [], lambda request: False

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self)
        if self.server.before(self):
            return
        folder, _, name = self.path.rpartition("/")
        if folder not in ("/org/model/resolve/main", f"/org/model/resolve/{COMMIT}"):
            self.answer(401)
        elif name not in self.server.files:
            self.answer(404)
        elif "Range" in self.headers:
            self.answer(206, self.server.files[name][: int(self.headers["Range"].partition("-")[2]) + 1])
        else:
            self.answer(200, self.server.files[name])

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        return True

    def log_message(self, *_):
        pass


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFLEET_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(library, "_failures", {})
    return tmp_path / "home"


@pytest.fixture
def hub(home, monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_operator")
        monkeypatch.setenv(library.TIMEOUT_VARIABLE, "30")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server
        server.shutdown()


@pytest.fixture
def gpufleet(home, tmp_path, monkeypatch, capsys):
    """The command, in this process."""

    def run(words):
        monkeypatch.setattr(sys, "argv", ["gpufleet", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    monkeypatch.setattr("signal.signal", lambda *_: None)
    operator = Operator(tmp_path)
    operator._run = run
    return operator
