"""A result as the JSON of `vllm bench serve` 0.35, with gpufleet's own keys after vLLM's."""

import math
from collections.abc import Collection
from typing import Any

from gpufleet.load.result import Result

FORMAT_VERSION = 1
_DETAILS = ("input_lens", "output_lens", "ttfts", "itls", "latencies", "start_times", "queue_times")


def summarise(result: Result, metrics: Collection[str]) -> dict[str, Any]:
    """`metrics` names the latencies to give statistics of."""
    test, duration, model = result.test, result.duration, result.servers[0].model
    return {
        "date": result.finished.strftime("%Y%m%d-%H%M%S"),
        "endpoint_type": test.backend,
        "backend": test.backend,
        "label": None,
        "model_id": model,
        "tokenizer_id": model,
        "num_prompts": result.count or len(result.samples) + result.failures.total(),
        "request_rate": test.request_rate or "inf",
        "burstiness": test.burstiness if math.isfinite(test.burstiness) else "inf",
        "max_concurrency": result.concurrency,
        "duration": duration,
        "completed": len(result.samples),
        "failed": result.failures.total(),
        "total_input_tokens": result.input_tokens,
        "total_output_tokens": result.output_tokens,
        "request_throughput": len(result.samples) / duration,
        "request_goodput": result.goodput,
        "output_throughput": result.output_throughput,
        "total_token_throughput": (result.input_tokens + result.output_tokens) / duration,
        **_each_request(result),
        "max_output_tokens_per_s": result.peak_tokens_per_second,
        "max_concurrent_requests": result.peak_requests_in_a_second,
        "rtfx": 0.0,
        **result.server_stats.speculation(),
        **_statistics(result, metrics),
        **_own_keys(result),
    }


def _each_request(result: Result) -> dict[str, list[Any]]:
    details = sorted((one for report in result.reports for one in report.details), key=lambda x: x["number"])
    if not details:
        samples = result.samples
        return {
            "latencies": [one.e2el for one in samples],
            "queue_times": [one.queue_time for one in samples],
        }
    lists = {name: [one[name] for one in details] for name in (*_DETAILS, "generated_texts")}
    return {**lists, "errors": [result.servers[one["target"]].redact(one["errors"]) for one in details]}


def _statistics(result: Result, metrics: Collection[str]) -> dict[str, float]:
    seconds = {}
    for name, latency in result.latencies.items():
        if name in metrics:
            seconds[f"mean_{name}_ms"] = latency.mean
            seconds[f"median_{name}_ms"] = latency.percentile(50)
            seconds[f"std_{name}_ms"] = latency.deviation
            seconds.update({f"p{rank:g}_{name}_ms": latency.percentile(rank) for rank in result.percentiles})
    return {key: value * 1000 for key, value in seconds.items()}


def _own_keys(result: Result) -> dict[str, Any]:
    first = result.servers[0]
    return {
        "format_version": FORMAT_VERSION,
        "valid": not result.invalid_reasons,
        "invalid_reasons": result.invalid_reasons,
        "interrupted": result.interrupted,
        "notes": list(result.notes),
        "failures_by_cause": dict(result.failures),
        "slo_met": result.slo_met,
        "slo_misses": result.missed_objectives,
        "seed": result.seed,
        "via": "job" if first.worker_url else ", ".join(sorted({one.via for one in result.servers})),
        "workers": len(result.reports),
        "itl_sample": result.test.itl_sample,
        "mean_concurrency": result.mean_concurrency,
        "peak_concurrency": sum(report.peak_open for report in result.reports),
        "client_max_lag_ms": result.max_lag * 1000,
        "client_busy_ratio": result.busy_ratio,
        "prefix_cache_hit_ratio": result.server_stats.prefix_cache_hit_ratio,
        "preemptions": result.server_stats.preemptions,
        "gpus": result.gpus,
        "output_throughput_per_gpu": result.output_throughput / result.gpus if result.gpus else None,
        "gpu_power_watts": result.watts,
        "joules_per_output_token": result.joules_per_token,
        "servers": _each_server(result),
    }


def _each_server(result: Result) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        {"name": server.name, "completed": 0, "failed": 0, "output_tokens": 0} for server in result.servers
    ]
    for sample in result.samples:
        rows[sample.server]["completed"] += 1
        rows[sample.server]["output_tokens"] += sample.output_len
    for failures in (one for report in result.reports for one in report.failures):
        rows[failures.target]["failed"] += failures.count
    return rows
