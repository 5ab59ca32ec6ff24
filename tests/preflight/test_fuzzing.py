"""Whatever preflight reads, mangled: it must answer with findings or a clear error, and never crash."""

import json
import random

import msgspec
import pytest

from gpufleet.engine.catalogue import catalogue_of
from gpufleet.model.errors import InputError
from gpufleet.preflight.checkpoint import Checkpoint
from gpufleet.targets.catalogues import MAX_BYTES, read_catalogue
from gpufleet.targets.models.library import Request, look_up
from tests.preflight.world import LLAMA_8B, MOE_WEIGHTS, findings, latent, llama_70b_fp8, write_model

ODD = [
    *(
        None,
        True,
        False,
        0,
        -1,
        1,
        7,
        2**31 - 1,
        10**30,
        0.5,
        1e308,
        "",
        " ",
        "auto",
        "8k",
        "9" * 5000,
        "nan",
    ),
    *(
        "{",
        '{"a": 1k}',
        "[" * 5000,
        "{0}",
        "٣",
        "1e999",
        "fp8",
        "*",
        "org/draft",
        [1, "x"],
        [[]],
        [{}] * 32,
        {},
    ),
    *({"model": "org/draft"}, {"model": [], "method": {}}, {"rope_type": []}, {"text_config": {"n_head": 1}}),
]
KEYS = """text_config quantization_config layer_types sliding_window sliding_window_pattern head_dim
    rope_scaling hybrid_override_pattern full_attention_interval model_max_length dtype index_topk"""
FLAGS = """max-model-len gpu-memory-utilization kv-cache-dtype kv-cache-memory-bytes quantization dtype
    hf-overrides max-num-seqs
    cpu-offload-gb speculative-config speculative-config.model compilation-config cudagraph-capture-sizes
    compilation-config.cudagraph_capture_sizes attention-backend decode-context-parallel-size"""


def mangled(content, chance):
    start = chance.randrange(len(content))
    filler = chance.choice([b"", chance.randbytes(4), b"-", b"9" * 30, b"null", b'"', content[start:]])
    return content[:start] + filler + content[start + chance.choice([0, 1, 9, len(content)]) :]


def test_any_config_and_any_flags_give_findings_that_print():
    chance, known_flags = random.Random(1), list(catalogue_of("0.32.0").flags)
    known_flags = [name for name in known_flags if "parallel-size" not in name]  # the loader checks those
    for _ in range(500):
        config = chance.choice([LLAMA_8B, latent(64)])
        config = config | {key: chance.choice(ODD) for key in chance.sample([*config, *KEYS.split()], 3)}
        names = [*chance.sample(FLAGS.split(), 3), chance.choice(known_flags)]
        model = Checkpoint(config=config, weights=chance.choice([None, MOE_WEIGHTS]))
        found = findings(
            chance.choice(["mi300x", "v340", "cpu"]),
            model,
            draft=model,
            version=chance.choice(["0.8.5", "0.16.0", "0.17.0", None]),
            args={name: chance.choice(ODD[1:]) for name in names},
            env={name: str(chance.choice(ODD)) for name in ("VLLM_CPU_KVCACHE_SPACE", "VLLM_ROCM_USE_AITER")},
            test={"concurrency": 8},
        )
        assert all(len(each.text) < 1000 for each in found)
        assert "memory" in {each["id"] for each in json.loads(msgspec.json.encode(found))}


def test_mangled_model_files_are_read_or_named(tmp_path):
    chance, files = random.Random(2), llama_70b_fp8()
    write_model(tmp_path, files)
    for _ in range(150):
        name = chance.choice(["config.json", "model.safetensors.index.json", "model-1.safetensors"])
        write_model(tmp_path, {name: mangled(files[name], chance)})
        found = look_up(Request(str(tmp_path)), offline=True)
        if isinstance(found, Checkpoint):
            assert found.weights or any(word in found.note for word in (name, "is missing"))
            findings("h100", found)
        else:
            assert name in found.why
        write_model(tmp_path, {name: files[name]})


def test_a_mangled_or_oversized_catalogue_is_refused_with_its_name(tmp_path):
    chance, file = random.Random(3), tmp_path / "fork.json"
    content, refusals = msgspec.json.encode(catalogue_of("0.8.5")), []
    for _ in range(100):
        file.write_bytes(mangled(content, chance))
        try:
            read_catalogue(str(file))
        except InputError as error:
            refusals.append(str(error))
    assert len(refusals) > 50
    assert all("fork.json" in each and "gpufleet flags" in each for each in refusals)
    file.write_bytes(b" " * MAX_BYTES + content)
    with pytest.raises(InputError, match="larger than 4 MiB"):
        read_catalogue(str(file))
