"""Imports the YAML file of `vllm serve --config`."""

from collections.abc import Iterator
from typing import Any

from gpufleet.engine.command import as_text
from gpufleet.importers.draft import Draft
from gpufleet.importers.server import add_server, server_of
from gpufleet.importers.shapes import as_pyyaml_reads
from gpufleet.spec.flags import PARALLEL_SIZES, flag_name
from gpufleet.spec.located import Map

# Such a file has no marker, so it is known by any of the flags that nearly everyone sets.
_USUAL = {
    *PARALLEL_SIZES,
    *(
        "model",
        "host",
        "port",
        "served-model-name",
        "dtype",
        "kv-cache-dtype",
        "quantization",
        "enforce-eager",
    ),
    *("max-model-len", "max-num-seqs", "max-num-batched-tokens", "gpu-memory-utilization"),
    *("trust-remote-code", "enable-prefix-caching", "compilation-config", "speculative-config"),
}


def is_config(data: Any) -> bool:
    return (
        isinstance(data, Map)
        and any(flag_name(key) in _USUAL for key in data)
        and all(key.replace("-", "_").replace(".", "_").isidentifier() for key in data)
    )


def import_config(data: Map, draft: Draft) -> None:
    add_server(server_of(list(config_words(data, draft)), {}, draft, draft.choices.model), draft)


def config_words(data: Map, draft: Draft) -> Iterator[str]:
    for key, value in as_pyyaml_reads(data).items():
        name = flag_name(key)
        if value is None or value == []:
            draft.note(f"{key} is left out: it has no value")
        elif isinstance(value, bool) and "." not in name:
            yield f"--{name}" if value else f"--no-{name}".replace("--no-no-", "--")
        elif isinstance(value, list):
            yield from (f"--{name}", *map(as_text, value))
        else:
            yield f"--{name}={as_text(value)}"
