"""`gpufleet bench` as people and scripts use it."""

import base64
import json
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpufleet.cli import bench_run
from gpufleet.load.team import worker_sources
from gpufleet.model.errors import FleetError, InputError

CAPTURES = Path(__file__).parents[3] / "shared/data/vllm"
SMALL = "--num-prompts 4 --max-concurrency 2 --random-input-len 16 --random-output-len 4"
GPUFLEET = [sys.executable, "-m", "gpufleet"]


@pytest.fixture
def bench(engine, capsys, tmp_path, monkeypatch):
    def call(flags, *more, status=0):
        capsys.readouterr()
        assert bench_run.run(["--base-url", engine.url, *flags.split(), *more]) == status
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return call


@pytest.mark.skipif(not CAPTURES.is_dir(), reason="the captures of vLLM are not here")
def test_the_table_and_the_result_file_hold_all_that_vllm_s_do(bench):
    flags = (
        "--goodput ttft:5000 tpot:500 --percentile-metrics ttft,tpot,itl,e2el --metric-percentiles 50,90,99"
    )
    table = bench(f"{SMALL} {flags} --save-result --save-detailed --result-filename r.json").out

    def layout(text):
        return [(line[:41], len(line)) if ":" in line else line for line in text.splitlines()]

    *theirs, closing = layout((CAPTURES / "bench_serve_table.txt").read_text())
    assert (layout(table)[: len(theirs)], layout(table)[-1]) == (theirs, closing)
    real, ours = (
        json.loads(path.read_text()) for path in (CAPTURES / "bench_serve_result.json", Path("r.json"))
    )
    assert [(key, type(x)) for key, x in ours.items()][: len(real)] == [(k, type(x)) for k, x in real.items()]


def test_flags_reach_the_request_as_vllm_spells_them(bench, engine):
    flags = "--endpoint /v1/chat/completions --temperature=0 --top_p 0.5 --metadata tp=2 gpu=mi300x -o json"
    result = json.loads(bench(f"{SMALL} {flags} --goodput e2el:0", "--extra-body", '{"priority": 1}').out)
    sent = engine.stats()["lastRequest"]
    expected = {"temperature": 0, "top_p": 0.5, "priority": 1, "ignore_eos": True, "max_completion_tokens": 4}
    assert {key: sent[key] for key in expected} == expected
    assert (result["backend"], result["tp"], result["request_goodput"]) == ("openai-chat", "2", 0)


def test_metrics_agree_with_the_result_and_are_in_base_units(bench, engine):
    engine.fault(stream_fault="error", fault_every=4)
    printed = bench(f"{SMALL} -o json --metrics-file out/bench.prom", status=1)
    result, text = json.loads(printed.out), Path("out/bench.prom").read_text()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(one.name, one.labels.get("quantile") or one.labels.get("cause")): one.value for one in samples}
    assert values["gpufleet_bench_ttft_seconds", "0.99"] == pytest.approx(result["p99_ttft_ms"] / 1000)
    assert values["gpufleet_bench_failures", "error_event"] == result["failed"] == 1
    assert "gpu_power" not in text
    assert "error_event: " in printed.err


@pytest.fixture
def pushgateway():
    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            server.groups[self.path] = self.rfile.read(int(self.headers["content-length"])).decode()
            self.send_response(server.status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.groups, server.status, server.url = {}, 200, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_pushed_metrics_are_those_of_the_file_grouped_by_model(bench, pushgateway):
    bench(f"{SMALL} --metrics-file bench.prom --pushgateway {pushgateway.url}/")
    group = f"/metrics/job/gpufleet_bench/model@base64/{base64.urlsafe_b64encode(b'standin/model').decode()}"
    assert pushgateway.groups == {group: Path("bench.prom").read_text()}


def test_a_refused_push_is_an_error_that_loses_no_result(bench, pushgateway):
    pushgateway.status = 400
    with pytest.raises(FleetError, match=r"cannot push the metrics to .*400"):
        bench(f"{SMALL} --result-filename r.json --pushgateway {pushgateway.url}")
    assert json.loads(Path("r.json").read_text())["completed"] == 4


def test_a_load_test_gives_a_result_for_each_level_and_flags_override_it(bench):
    spec = {"inputLen": 16, "outputLen": 99, "concurrency": [1, 2], "slo": {"e2elP99.9Ms": 0.001}}
    document = {"apiVersion": "gpufleet/v1", "kind": "LoadTest", "metadata": {"name": "t"}, "spec": spec}
    Path("t.yaml").write_text(json.dumps(document))
    printed = bench("t.yaml --random-output-len 2 -o json --result-filename r.json", status=1)
    results = json.loads(printed.out)
    found = [(one["max_concurrency"], one["total_output_tokens"], one["slo_met"]) for one in results]
    assert found == [(1, 20, False), (2, 40, False)]
    assert results[0]["p99.9_e2el_ms"] > 0
    assert list(map(json.loads, Path("r.json").read_text().splitlines())) == results
    assert "SLO missed: e2elP99.9Ms" in printed.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ramp-up-strategy linear --profile", "does not have --ramp-up-strategy.*, --profile"),
        ("--max-concurency 4", "did you mean --max-concurrency"),
        ("--backend tgi", "but not 'tgi'"),
        ("--num-prompts 0", "from 1 to 10000000"),
        ("--request-rate nan", "must be a number"),
        ("--duration 5", "needs a concurrency or a request rate"),
        ("--duration soon", "such as 90"),
        ("--goodput itl:5", "ttft:MS"),
        ("--extra-body [1]", "JSON object"),
        ("--backend openai --endpoint /v1/chat/completions", "needs --backend openai-chat"),
        ("--base-url http://me:secret@127.0.0.1:1", "no password"),
        ("--header x=é", "outside ASCII"),
        ("--model standin/modle", 'did you mean "standin/model"'),
        ("--dataset-name sharegpt", "needs a file"),
        ("--dataset-name custom --dataset-path gone", "gone: no such file"),
        ("--result-filename .", "is a folder"),
        ("--pushgateway http://me:secret@127.0.0.1:1", "--pushgateway: expected a URL"),
        ("--job", "for a deployment"),
        ("-o json --metrics-file -", "both want standard output"),
    ],
)
def test_bad_flags_are_named_and_nothing_is_sent(bench, engine, flags, message):
    sent = engine.stats()["requests"]
    with pytest.raises(InputError, match=message) as raised:
        bench(flags)
    assert "secret" not in str(raised.value)
    assert engine.stats()["requests"] == sent


def test_ctrl_c_gives_the_partial_result(engine):
    engine.fault(itl_ms=5)
    sent = engine.stats()["requests"]
    command = [*GPUFLEET, "bench", "serve", "--port", str(engine.port), *SMALL.split(), "-o", "json"]
    with subprocess.Popen([*command, "--num-prompts", "10000"], stdout=subprocess.PIPE) as process:
        while engine.stats()["requests"] < sent + 6 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        result = json.load(process.stdout)
    assert (process.returncode, result["interrupted"], result["valid"], result["failed"]) == (
        130,
        True,
        False,
        0,
    )
    assert 4 <= result["completed"] < 10000


def test_the_worker_runs_with_nothing_installed(tmp_path):
    (tmp_path / "worker").mkdir()
    for name, text in worker_sources().items():
        (tmp_path / "worker" / name).write_text(text)
    subprocess.run([sys.executable, "-S", "-E", "-m", "worker"], cwd=tmp_path, input=b"", check=True)
