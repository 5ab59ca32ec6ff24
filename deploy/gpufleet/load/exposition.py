"""Results as Prometheus metrics. What was not measured has no series."""

from collections.abc import Iterator, Mapping, Sequence
from http.client import HTTPException

from prometheus_client import CollectorRegistry, Metric, generate_latest, push_to_gateway
from prometheus_client.registry import Collector

from gpufleet.load.result import Result
from gpufleet.load.worker.failure import excerpt
from gpufleet.model.errors import FleetError

_PUSH_SECONDS = 15
_GAUGES = {
    "valid": "1 if the run was whole and the client kept up, else 0.",
    "slo_met": "1 if the run was valid and kept every limit of its LoadTest's slo, else 0.",
    "finished_timestamp_seconds": "When the run ended.",
    "duration_seconds": "How long the run took.",
    "completed_requests": "Requests that succeeded.",
    "failed_requests": "Requests that failed.",
    "input_tokens": "Prompt tokens of the requests that succeeded.",
    "output_tokens": "Generated tokens of the requests that succeeded.",
    "requests_per_second": "Requests that succeeded, over the duration.",
    "good_requests_per_second": "Requests within the goodput limits, over the duration.",
    "output_tokens_per_second": "Generated tokens over the duration.",
    "mean_concurrency": "Requests open, averaged over the run.",
    "client_max_lag_seconds": "The furthest that a worker fell behind.",
    "prefix_cache_hit_ratio": "Prompt tokens that the servers found in their prefix caches.",
    "preemptions": "Requests that the servers preempted.",
    "speculative_acceptance_ratio": "Drafted tokens that were accepted.",
    "gpus": "GPUs of the replicas under test.",
    "gpu_power_watts": "Mean power draw of those GPUs together.",
    "output_token_energy_joules": "GPU energy for each generated token.",
}
_LATENCIES = {
    "ttft": "Time to the first token.",
    "tpot": "A request's mean time for each token after the first.",
    "itl": "Time between a stream's token events.",
    "e2el": "Time to the last token.",
}


class ResultCollector(Collector):
    def __init__(self, results: Sequence[Result], labels: Mapping[str, str]) -> None:
        self._runs = [
            (
                result,
                {
                    **labels,
                    "model": result.servers[0].model,
                    "concurrency": str(result.concurrency or "unlimited"),
                },
            )
            for result in results
        ]

    def collect(self) -> Iterator[Metric]:
        measured = [(_gauge_values(result), labels) for result, labels in self._runs]
        for name, description in _GAUGES.items():
            gauge = Metric(f"gpufleet_bench_{name}", description, "gauge")
            for values, labels in measured:
                if (value := values[name]) is not None:
                    gauge.add_sample(gauge.name, labels, value)
            if gauge.samples:
                yield gauge
        failures = Metric("gpufleet_bench_failures", "Requests that failed, by cause.", "gauge")
        for result, labels in self._runs:
            for cause, count in result.failures.items():
                failures.add_sample(failures.name, {**labels, "cause": cause}, count)
        yield failures
        yield from map(self._summary, _LATENCIES)

    def _summary(self, name: str) -> Metric:
        summary = Metric(f"gpufleet_bench_{name}_seconds", _LATENCIES[name], "summary")
        for result, labels in self._runs:
            latency = result.latencies[name]
            for rank in sorted({50.0, *result.percentiles}) if latency.count else ():
                summary.add_sample(
                    summary.name, {**labels, "quantile": f"{rank / 100:g}"}, latency.percentile(rank)
                )
            summary.add_sample(f"{summary.name}_sum", labels, latency.total)
            summary.add_sample(f"{summary.name}_count", labels, latency.count)
        return summary


def exposition(results: Sequence[Result], labels: Mapping[str, str]) -> str:
    return generate_latest(_registry(results, labels)).decode()


def push(url: str, results: Sequence[Result], labels: Mapping[str, str]) -> None:
    """Replace what a Pushgateway holds for this model and these labels."""
    group = {**labels, "model": results[0].servers[0].model}
    try:
        push_to_gateway(url, "gpufleet_bench", _registry(results, labels), group, _PUSH_SECONDS)
    except (OSError, HTTPException) as error:
        raise FleetError(f"cannot push the metrics to {url}: {excerpt(str(error).encode())}") from error


def _registry(results: Sequence[Result], labels: Mapping[str, str]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(ResultCollector(results, labels))
    return registry


def _gauge_values(result: Result) -> dict[str, float | None]:
    acceptance = result.server_stats.speculation().get("spec_decode_acceptance_rate")
    return {
        "valid": not result.invalid_reasons,
        "slo_met": result.slo_met,
        "finished_timestamp_seconds": result.finished.timestamp(),
        "duration_seconds": result.duration,
        "completed_requests": len(result.samples),
        "failed_requests": result.failures.total(),
        "input_tokens": result.input_tokens,
        "output_tokens": result.output_tokens,
        "requests_per_second": len(result.samples) / result.duration,
        "good_requests_per_second": result.goodput,
        "output_tokens_per_second": result.output_throughput,
        "mean_concurrency": result.mean_concurrency,
        "client_max_lag_seconds": result.max_lag,
        "prefix_cache_hit_ratio": result.server_stats.prefix_cache_hit_ratio,
        "preemptions": result.server_stats.preemptions,
        "speculative_acceptance_ratio": acceptance and acceptance / 100,
        "gpus": result.gpus,
        "gpu_power_watts": result.watts,
        "output_token_energy_joules": result.joules_per_token,
    }
