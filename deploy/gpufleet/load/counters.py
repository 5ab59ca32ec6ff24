"""What the servers themselves counted during a run."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from gpufleet.load.server import Server, UnreachableError

Counters = dict[str, float]
_WANTED = ("vllm:prefix_cache_", "vllm:gpu_prefix_cache_", "vllm:num_preemptions", "vllm:spec_decode_num_")


@dataclass(frozen=True)
class ServerStats:
    """A figure is None unless every server gave it, before and after, and none restarted in between."""

    growth: Counters

    @classmethod
    def between(cls, before: Sequence[Counters], after: Sequence[Counters]) -> "ServerStats":
        pairs = list(zip(before, after, strict=True))
        names = set(after[0]).intersection(*before, *after)
        steps = {name: [new[name] - old[name] for old, new in pairs] for name in names}
        return cls({name: sum(each) for name, each in steps.items() if 0 <= min(each) <= sum(each) < 1e18})

    @property
    def prefix_cache_hit_ratio(self) -> float | None:
        hits, queries = self.growth.get("prefix_cache_hits"), self.growth.get("prefix_cache_queries")
        return hits / queries if queries and hits is not None else None

    @property
    def preemptions(self) -> int | None:
        return int(self.growth["num_preemptions"]) if "num_preemptions" in self.growth else None

    def speculation(self) -> dict[str, Any]:
        """Under vLLM's result keys. Empty if no token was drafted."""
        drafts, drafted, accepted, verified = (
            int(self.growth.get(f"spec_decode_num_{name}", 0))
            for name in ("drafts", "draft_tokens", "accepted_tokens", "verified_tokens")
        )
        if not (drafts and drafted):
            return {}
        by_position: list[float] = []
        while (key := f"spec_decode_num_accepted_tokens_per_pos{len(by_position)}") in self.growth:
            by_position.append(self.growth[key] / drafts)
        return {
            "spec_decode_acceptance_rate": 100 * accepted / drafted,
            "spec_decode_acceptance_length": 1 + accepted / drafts,
            "spec_decode_num_drafts": drafts,
            "spec_decode_draft_tokens": drafted,
            "spec_decode_accepted_tokens": accepted,
            "spec_decode_verified_tokens": verified,
            "spec_decode_per_position_acceptance_rates": by_position,
        }


def scrape(servers: Sequence[Server]) -> list[Counters]:
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(_scrape, servers))


def parse(exposition: str) -> Counters:
    """Each wanted counter under its present name, summed over the server's engines."""
    counters: Counters = defaultdict(float)
    lines = "\n".join(line for line in exposition.split("\n") if line.startswith(_WANTED))
    for family in text_string_to_metric_families(lines):
        for sample in family.samples:
            if sample.name.endswith("_total"):
                name = sample.name.removeprefix("vllm:").removesuffix("_total")
                counters[name + sample.labels.get("position", "")] += sample.value
    # Some releases export the prefix cache under its old name, and some under both.
    return {name.removeprefix("gpu_"): value for name, value in counters.items()}


def _scrape(server: Server) -> Counters:
    try:
        status, body = server.call("/metrics")
        return parse(body.decode()) if status == 200 else {}
    except (UnreachableError, ValueError):
        return {}
