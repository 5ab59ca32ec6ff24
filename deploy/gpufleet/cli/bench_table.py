"""The table that `vllm bench serve` prints, and a section of gpufleet's own under it."""

from collections.abc import Iterator, Sequence
from typing import Any

_WIDTH = 50
_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "max_concurrency": "Maximum request concurrency",
    "request_rate": "Request rate configured (RPS)",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "total_token_throughput": "Total token throughput (tok/s)",
}
_LATENCIES = {
    "ttft": ("TTFT", "Time to First Token"),
    "tpot": ("TPOT", "Time per Output Token (excl. 1st token)"),
    "itl": ("ITL", "Inter-token Latency"),
    "e2el": ("E2EL", "End-to-end Latency"),
    "client_queue_time": ("Client Queue Time", "Client-side Queueing"),
    "e2el_including_client_queue": ("E2EL incl. Client Queue", "Queue-inclusive End-to-end Latency"),
}
_SPECULATION = {
    "spec_decode_acceptance_rate": "Acceptance rate (%)",
    "spec_decode_acceptance_length": "Acceptance length",
    "spec_decode_num_drafts": "Drafts",
    "spec_decode_draft_tokens": "Draft tokens",
    "spec_decode_accepted_tokens": "Accepted tokens",
    "spec_decode_verified_tokens": "Verified tokens",
}
_OWN = {
    "mean_concurrency": "Mean open requests",
    "peak_concurrency": "Most open requests",
    "client_max_lag_ms": "Longest client lag (ms)",
    "client_busy_ratio": "Client busy (%)",
    "prefix_cache_hit_ratio": "Prefix cache hit rate (%)",
    "preemptions": "Preemptions",
    "output_throughput_per_gpu": "Output throughput per GPU (tok/s)",
    "gpu_power_watts": "GPU power (W)",
    "joules_per_output_token": "Energy per output token (J)",
}


def table(summary: dict[str, Any], percentiles: Sequence[float]) -> str:
    return "\n".join(_lines(summary, percentiles))


def _lines(summary: dict[str, Any], percentiles: Sequence[float]) -> Iterator[str]:
    yield " Serving Benchmark Result ".center(_WIDTH, "=")
    yield from _rows(
        {**summary, "max_concurrent_requests": float(summary["max_concurrent_requests"])}, _TOTALS
    )
    for key, (name, title) in _LATENCIES.items():
        if f"mean_{key}_ms" in summary:
            yield _heading(title)
            statistics = ("mean", "median", *(f"p{rank:g}" for rank in percentiles))
            yield from _rows(
                summary, {f"{one}_{key}_ms": f"{one.capitalize()} {name} (ms)" for one in statistics}
            )
    if "spec_decode_num_drafts" in summary:
        yield _heading("Speculative Decoding")
        yield from _rows(summary, _SPECULATION)
        if rates := summary["spec_decode_per_position_acceptance_rates"]:
            yield "Per-position acceptance (%):"
            yield from (_row(f"  Position {position}", rate * 100) for position, rate in enumerate(rates))
    yield _heading("Client and Server")
    yield from _rows(summary, _OWN)
    if summary["itl_sample"] > 1:
        yield _row("ITL from one stream in", summary["itl_sample"])
    if summary["via"] != "direct":
        yield _row("Sent via", summary["via"])
    if summary["slo_met"] is not None:
        yield _row("SLO", "met" if summary["slo_met"] else "MISSED")
    yield _row("Result", "PARTIAL" if summary["interrupted"] else "valid" if summary["valid"] else "INVALID")
    yield "=" * _WIDTH


def _heading(title: str) -> str:
    return f"{title:-^{_WIDTH}}"


def _rows(summary: dict[str, Any], labels: dict[str, str]) -> Iterator[str]:
    for key, label in labels.items():
        if (value := summary[key]) not in (None, "inf"):
            yield _row(label, value * 100 if key.endswith("_ratio") else value)


def _row(label: str, value: object) -> str:
    return f"{label + ':':<40} {value:<10{'.2f' if isinstance(value, float) else ''}}"
