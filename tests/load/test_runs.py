"""Whole runs against the stand-in engine."""

import json
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gpufleet.load.runner import Subject, measure, run_load_test
from gpufleet.load.server import Server, bearer
from gpufleet.load.summary import summarise
from gpufleet.load.worker.run import Run
from gpufleet.load.worker.task import Row, Target, Task
from gpufleet.model.errors import FleetError, InputError
from gpufleet.spec.loadtest import LoadTest
from tests import standin


def server(engine, **fields):
    return Server(**{"url": engine.url, "name": f"port {engine.port}", **fields})


def runs(subject, progress=lambda *_: None, detailed=False, **fields):
    usual = {"name": "t", "input_len": 40, "output_len": 8, "concurrency": 2, "num_prompts": 6}
    subject = subject if isinstance(subject, Subject) else Subject(servers=[server(subject)])
    return list(run_load_test(LoadTest(**{**usual, **fields}), subject, progress, detailed))


def run(subject, **fields):
    (result,) = runs(subject, **fields)
    return result


def worker_process():
    (worker,) = (one for one in psutil.Process().children() if "gpufleet.load.worker" in one.cmdline())
    return worker


def test_the_server_sees_all_the_concurrency_that_was_asked_for(new_engine):
    engine = new_engine(hang=True)

    def release_when_full(*_):
        if engine.stats()["requests"] >= 256:
            seen.append(engine.stats()["requests"])
            engine.fault(hang=False)

    seen = []
    result = run(
        engine, progress=release_when_full, concurrency=256, num_prompts=300, output_len=2, workers=3
    )
    assert (seen[0], len(result.samples), len(result.reports)) == (256, 300, 3)
    assert summarise(result, [])["peak_concurrency"] == 256


def test_a_client_that_is_held_up_marks_its_result_invalid(engine):
    def hold_up_once(*_):
        if engine.stats()["running"] and not held:
            held.append(worker_process())
            held[0].send_signal(signal.SIGSTOP)
            time.sleep(0.8)
            held[0].send_signal(signal.SIGCONT)

    held = []
    engine.fault(itl_ms=20)
    result = run(engine, progress=hold_up_once, output_len=50, num_prompts=2)
    assert result.max_lag > 0.7
    assert result.invalid_reasons[0].startswith("client-bound: a worker was over 50 ms behind")


def test_no_run_level_or_warm_up_finds_another_s_prompts_in_the_cache(engine):
    load = {"input_len": 200, "concurrency": (1, 2), "num_warmups": 3}
    results = runs(engine, **load) + runs(engine, **load)
    assert [result.server_stats.prefix_cache_hit_ratio for result in results] == [0] * 4


def test_a_seed_or_a_shared_prefix_shows_as_cache_hits(engine):
    first, again = (run(engine, input_len=160, seed=7, workers=workers) for workers in (1, 2))
    assert (first.server_stats.prefix_cache_hit_ratio, again.server_stats.prefix_cache_hit_ratio) == (0, 1)
    shared = run(engine, input_len=32, prefix_len=96)
    assert shared.server_stats.prefix_cache_hit_ratio == pytest.approx(5 / 6 * 96 / 128)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("error", "error_event"),
        ("empty", "empty_stream"),
        ("cut", "cut_stream"),
        ("unfinished", "cut_stream"),
        ("garbage", "malformed"),
        ("endless_line", "malformed"),
        ("http_500", "http_500"),
    ],
)
def test_a_broken_stream_is_a_failure_and_adds_no_tokens(engine, fault, cause):
    engine.fault(stream_fault=fault, fault_every=2)
    result = run(engine, itl_sample=2)
    assert (dict(result.failures), len(result.samples), result.output_tokens) == ({cause: 3}, 3, 24)
    assert result.latencies["ttft"].count == 3


@pytest.mark.parametrize("fault", [{"hang": True}, {"stream_fault": "stall"}])
def test_a_stalled_server_ends_the_run(engine, fault):
    engine.fault(**fault)
    (result,) = runs(engine, num_prompts=1000, concurrency=(2, 4), stall_timeout="200ms")
    assert dict(result.failures) == {"stalled": 2}
    assert "sent no token for 0.2 s" in result.invalid_reasons[0]


def test_streams_whose_tokens_wait_in_the_kernel_are_not_taken_for_stalled(engine):
    engine.fault(itl_ms=20)
    result = run(engine, itl_sample=2, concurrency=1, num_prompts=2, output_len=50, stall_timeout="600ms")
    assert (result.failures.total(), result.output_tokens) == (0, 100)
    assert (result.latencies["itl"].count, result.latencies["tpot"].count) == (49, 2)
    assert min(sample.tpot for sample in result.samples) > 0.015


def test_a_server_that_dies_ends_a_timed_run(new_engine):
    engine = new_engine(itl_ms=5)
    result = run(
        engine, progress=lambda _, done, __: done and engine.process.kill(), duration="60s", num_prompts=None
    )
    assert result.failures["connect"] >= 90
    assert "requests in a row" in result.invalid_reasons[0]


def test_a_worker_that_dies_is_an_error_and_not_a_smaller_result(engine):
    engine.fault(hang=True)
    with pytest.raises(FleetError, match="load worker 1: it ended without a result"):
        run(engine, progress=lambda *_: worker_process().kill())


@pytest.mark.parametrize("reason", [TimeoutError, KeyboardInterrupt])
def test_a_caller_in_another_thread_can_cancel_and_no_worker_is_left(engine, reason):
    def tick():
        workers.append(worker_process())
        raise reason

    workers, test = [], LoadTest(name="t", input_len=8, concurrency=1, duration="1m")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(measure, test, Subject(servers=[server(engine)]), tick)
    assert isinstance(call.exception(), reason)
    assert not workers[0].is_running()


def test_failed_requests_count_against_an_objective(engine):
    engine.fault(stream_fault="error", fault_every=3)
    result = run(engine, slo={"ttftP50Ms": 1e6, "ttftP99Ms": 1e6})
    assert result.missed_objectives == ["ttftP99Ms cannot hold, because 2 of 6 requests failed"]
    assert result.slo_met is False


def test_an_open_loop_keeps_its_schedule_when_the_server_falls_behind(new_engine):
    engine = new_engine(hang=True)
    release = lambda *_: engine.stats()["requests"] == 20 and engine.fault(hang=False)  # noqa: E731
    result = run(
        engine, progress=release, concurrency=None, request_rate=100, burstiness=float("inf"), num_prompts=20
    )
    due = [sample.start - sample.queue_time for sample in result.samples]
    assert due == pytest.approx([number / 100 for number in range(1, 21)])
    assert result.reports[0].peak_open == 20


def test_a_timed_run_stops_sending_and_lets_open_requests_finish(engine):
    engine.fault(itl_ms=10)
    result = run(engine, duration="300ms", num_prompts=None)
    assert len(result.samples) > 2
    assert max(sample.start for sample in result.samples) < 0.35
    assert result.output_tokens == 8 * len(result.samples)


def test_several_tokens_in_one_event_are_counted_from_usage(engine):
    engine.fault(tokens_per_event=3, itl_ms=2)
    result = run(engine, output_len=10)
    assert (result.output_tokens, result.latencies["itl"].count) == (60, 18)
    assert result.latencies["tpot"].mean == pytest.approx(result.latencies["itl"].mean / 3)
    assert sum(result.reports[0].tokens_by_second) == pytest.approx(60)
    assert result.server_stats.speculation()["spec_decode_acceptance_length"] == 3


@pytest.mark.parametrize("delta", ["reasoning", "tool_calls"])
def test_chat_counts_reasoning_and_tool_calls_but_not_the_opening_event(engine, delta):
    engine.fault(delta=delta)
    assert run(engine, backend="openai-chat").latencies["itl"].count == 6 * 7


def test_a_reply_without_usage_is_counted_by_its_events_and_noted(engine):
    engine.fault(stream_fault="no_usage")
    result = run(engine)
    assert (result.input_tokens, result.output_tokens) == (240, 48)
    assert "6 replies gave no token usage" in result.notes[0]


def test_random_lengths_are_exact_and_cover_their_range(engine):
    result = run(engine, input_len=10, output_len=4, range_ratio=0.25, prefix_len=5, num_prompts=150, seed=1)
    assert {sample.input_len for sample in result.samples} == set(range(5 + 7, 5 + 13 + 1))
    assert {sample.output_len for sample in result.samples} == {3, 4, 5}
    assert result.notes == []


def test_a_request_larger_than_the_socket_s_buffer_is_sent_whole(new_engine):
    engine = new_engine("--max-model-len", "2000000")
    assert run(engine, input_len=1_000_000, num_prompts=1).input_tokens == 1_000_000


def test_lengths_past_the_context_are_refused_before_anything_is_sent(engine):
    sent = engine.stats()["requests"]
    with pytest.raises(InputError, match="context is 2048"):
        run(engine, input_len=2048)
    assert engine.stats()["requests"] == sent


def test_load_is_spread_over_servers_and_percentiles_cover_them_all(engine, new_engine):
    servers = [server(engine), server(new_engine(ttft_ms=200))]
    result = run(Subject(servers=servers), concurrency=4, num_prompts=4, workers=4, slo={"ttftP99Ms": 150})
    assert [row["completed"] for row in summarise(result, [])["servers"]] == [2, 2]
    assert result.latencies["ttft"].percentile(100) == max(sample.ttft for sample in result.samples)
    assert result.slo_met is False
    assert "over its limit of 150" in result.missed_objectives[0]


def test_energy_comes_from_readings_taken_during_the_run(engine):
    def meter(_):
        time.sleep(0.02)
        return 500.0

    engine.fault(itl_ms=10)
    found = summarise(run(Subject(servers=[server(engine)], gpus=2, power=meter)), [])
    assert found["joules_per_output_token"] == pytest.approx(500 * found["duration"] / 48)
    assert found["output_throughput_per_gpu"] == found["output_throughput"] / 2
    unknown = run(Subject(servers=[server(engine)], power=lambda _: None))
    assert (unknown.watts, unknown.joules_per_token) == (None, None)
    assert "power was not measured" in unknown.notes[0]


def test_tls_is_verified_and_the_key_is_sent(new_engine, tmp_path, monkeypatch):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    options = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(["openssl", *options.split(), *names], check=True, capture_output=True)
    engine = new_engine("--ssl-certfile", certificate, "--ssl-keyfile", key, api_key="secret", itl_ms=1)

    def over_tls(key, **fields):
        url = f"https://127.0.0.1:{engine.port}"
        return run(Subject(servers=[server(engine, url=url, headers=bearer(key), **fields)]), itl_sample=2)

    with pytest.raises(FleetError, match="SSL_CERT_FILE"):
        over_tls("secret")
    with pytest.raises(FleetError, match="401: it refused the API key"):
        over_tls("wrong", insecure=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert over_tls("secret").output_tokens == 48


def test_a_refused_connection_names_the_server():
    nobody = Server(url=f"http://127.0.0.1:{standin.free_port()}", name="chat-0")
    with pytest.raises(FleetError, match="cannot reach chat-0: connection refused"):
        run(Subject(servers=[nobody]))


def test_sharegpt_keeps_vllm_s_choice_and_repeats_miss_the_cache(engine, tmp_path):
    pairs = [(40, 5), (2, 5), (1100, 5), (40, 2), (50, 6)]
    talks = [{"conversations": [{"value": f"p{n} " * n}, {"value": "a " * m}]} for n, m in pairs]
    (path := tmp_path / "talks.json").write_text(json.dumps([*talks, {"conversations": []}]))
    result = run(engine, dataset="sharegpt", dataset_path=str(path), output_len=None)
    assert sorted((one.input_len, one.output_len) for one in result.samples) == [(40, 5)] * 3 + [(50, 6)] * 3
    assert result.server_stats.prefix_cache_hit_ratio == 0


@pytest.mark.parametrize(("skip", "lengths"), [(True, [2, 1]), (False, [5, 4])])
def test_jsonl_as_windows_saves_it_is_sent_in_order(engine, tmp_path, skip, lengths):
    text = '\ufeff{"prompt": "a é", "output_tokens": 3}\r\n\r\n{"prompt": "b", "output_tokens": "4"}\r\n'
    (path := tmp_path / "rows.jsonl").write_bytes(text.encode())
    load = {"dataset": "custom", "dataset_path": str(path), "shuffle": False, "skip_chat_template": skip}
    found = summarise(run(engine, **load, output_len=None, num_prompts=2, detailed=True), [])
    assert (found["input_lens"], found["output_lens"]) == (lengths, [3, 4])
    assert found["generated_texts"] == [" Paris. Paris", " Paris. Paris is"]


@pytest.mark.parametrize(
    ("dataset", "content", "message"),
    [
        ("custom", b'{"prompt": "a"}\n{"text": "b"}', "file:2: Object missing required field `prompt`"),
        ("custom", b"\n", "holds no prompt"),
        ("custom", '{"prompt": "a"}'.encode("utf-16"), "save it as UTF-8"),
        ("sharegpt", b'{"prompt": "a"}', "a ShareGPT file is"),
        ("sharegpt", b'[{"x": ' + b"[" * 100_000, "a ShareGPT file is"),
    ],
    ids=range(5),
)
def test_a_bad_data_set_is_refused_with_its_place(engine, tmp_path, dataset, content, message):
    (path := tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=message):
        run(engine, dataset=dataset, dataset_path=str(path))


def test_tokens_do_not_gather_while_a_request_is_going_out(engine, monkeypatch):
    # A request this large leaves in many parts, as a handshake over a real network does.
    target = Target(f"{engine.url}/v1/completions", "standin/model", {}, False)
    load = {"count": 1, "duration": None, "concurrency": 1, "rate": None, "burstiness": None, "seed": 0}
    rest = {"itl_sample": 1, "stall_timeout": 60, "detailed": False}
    one = Run(Task([target], False, {"user": "x" * (8 << 20)}, [Row("Hi", 1, 2)], **load, **rest))
    one._gather, unsent_at_a_pause = 0.01, []
    streams = one._traffic.streams.values()
    monkeypatch.setattr(
        time, "sleep", lambda _: unsent_at_a_pause.extend(len(x.connection.unsent) for x in streams)
    )
    report = one.run(threading.Event(), lambda *_: None)
    monkeypatch.undo()
    assert len(report.columns["start"]) == 1
    assert not any(unsent_at_a_pause)
