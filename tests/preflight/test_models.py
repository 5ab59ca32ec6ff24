import json
import os
import threading
import time

import pytest

from gpufleet.model.launch import Mount
from gpufleet.preflight.checkpoint import Unknown
from gpufleet.targets.models import library
from gpufleet.targets.models.library import Request, look_up
from tests.preflight.conftest import COMMIT
from tests.preflight.world import GIB, llama_70b_fp8, safetensors, write_model

WEIGHTS = {"layers": {"F8_E4M3": 64 * GIB}, "outer": {"BF16": 4 * GIB}}
INDEX = "model.safetensors.index.json"


def find(offline=False, **request):
    return look_up(Request(**{"model": "org/model", **request}), offline)


def test_a_hub_model_is_read_from_headers_of_one_commit_and_then_from_the_cache(hub):
    assert find().weights == WEIGHTS
    assert all(COMMIT in each.path for each in hub.requests[1:])
    assert all("Range" in each.headers for each in hub.requests if each.path.endswith(".safetensors"))
    hub.requests.clear()
    assert (find().weights, find(offline=True).weights, hub.requests) == (WEIGHTS, WEIGHTS, [])


def test_offline_asks_only_the_pools_mirror(hub, monkeypatch):
    assert ("offline" in find(offline=True).why, hub.requests) == (True, [])
    assert find(offline=True, mirror=f"{hub.url}/").weights == WEIGHTS


def test_a_mirror_gets_the_deployments_token_and_never_the_operators(hub):
    def tokens(**request):
        hub.requests.clear()
        find(**request)
        return {each.headers["Authorization"] for each in hub.requests}

    assert tokens(model="org/a") == {"Bearer hf_operator"}
    assert tokens(model="org/b", mirror=hub.url) == {None}
    assert tokens(model="org/c", mirror=hub.url, token="hf_own") == {"Bearer hf_own"}
    assert "hf_own" not in find(token="hf_own\nx").why


def test_a_token_does_not_follow_a_redirect_to_another_host(hub):
    elsewhere = hub.url.replace("127.0.0.1", "localhost")
    hub.before = lambda r: "127" in r.headers["Host"] and r.answer(302, Location=elsewhere + r.path)
    assert find().weights == WEIGHTS
    assert {
        each.headers["Authorization"] for each in hub.requests if "localhost" in each.headers["Host"]
    } == {None}


def test_a_gated_model_is_unknown_and_says_what_it_needs(hub):
    assert "HF_TOKEN" in find(model="org/gated").fix


def test_a_silent_hub_is_waited_for_once(hub, monkeypatch):
    monkeypatch.setenv(library.TIMEOUT_VARIABLE, "0.2")
    released = threading.Event()
    hub.before = lambda request: released.wait(60)
    assert ["did not answer" in find(model=name).why for name in ("org/model", "org/other")] == [True, True]
    assert len(hub.requests) <= 1
    released.set()


def test_a_reading_that_was_cut_short_is_carried_on_and_a_stale_one_serves_when_the_hub_fails(
    hub, monkeypatch
):
    hub.before = lambda request: "model-4" in request.path and request.answer(503)
    assert (find().weights, "503" in find().note) == (None, True)
    hub.before, hub.requests = lambda request: False, []
    library._failures.clear()
    assert (find().weights, len(hub.requests)) == (WEIGHTS, 1)
    monkeypatch.setattr(time, "time", lambda now=time.time(): now + 2 * 86400)  # noqa: B008
    hub.before = lambda request: request.answer(500)
    assert (find().weights, len(hub.requests)) == (WEIGHTS, 2)


def test_a_mirror_that_ignores_ranges_is_not_read_past_the_header(hub):
    sent = []

    def whole(request):
        if request.path.endswith("model.safetensors"):
            request.answer(200, header)
            for _ in range(1024):
                sent.append(request.wfile.write(bytes(2**20)))
            return True
        return False

    header = safetensors(**{f"layers__0__{'x' * 100}{n}": ("BF16", 1) for n in range(2000)})
    hub.files, hub.before = {"config.json": b"{}"}, whole
    assert find().weights == {"layers": {"BF16": 2000}}
    assert len(sent) < 100


def test_a_damaged_cache_is_read_anew(hub, home):
    find()
    next(home.rglob("*.json")).write_text('{"format": 1, "time"')
    assert find().weights == WEIGHTS


def test_a_folder_is_found_through_its_mount_and_may_have_a_bom(tmp_path):
    files = llama_70b_fp8()
    write_model(tmp_path / "big", files | {"config.json": b"\xef\xbb\xbf" + files["config.json"]})
    assert find(model="/inside/big", mounts=(Mount(host=str(tmp_path), path="/inside"),)).weights == WEIGHTS
    assert "not on this machine" in find(model="/inside/big").why


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", b"[]", "config.json is not valid"),
        ("config.json", b'{"a":' * 100 + b"1" + b"}" * 100, "nested"),
        ("config.json", b"[" * 100_000, "config.json is not valid"),
        ("config.json", b" " * (9 * 2**20), "larger than 8 MiB"),
        (INDEX, json.dumps({"weight_map": {"a": "../other"}}).encode(), "outside the model"),
        (INDEX, json.dumps({"weight_map": {str(n): str(n) for n in range(3000)}}).encode(), "more than 2000"),
        (INDEX, json.dumps({"weight_map": {"a": "gone"}}).encode(), "gone is missing"),
        ("model-1.safetensors", b"version https://git-lfs", "Git LFS pointer"),
        ("model-1.safetensors", b"", "not a safetensors file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named(tmp_path, name, content, words):
    found = find(model=write_model(tmp_path, llama_70b_fp8() | {name: content}))
    assert words in (found.why if isinstance(found, Unknown) else found.note)


def test_a_pipe_is_not_waited_on(tmp_path):
    os.mkfifo(tmp_path / "config.json")
    assert "no config.json" in find(model=str(tmp_path)).why
