"""Models with the dimensions of well-known ones, and a short way to run preflight on them."""

import json
import struct

import msgspec

from gpufleet.engine.resolve import resolve
from gpufleet.hardware.table import by_name
from gpufleet.preflight.case import Case
from gpufleet.preflight.checkpoint import Checkpoint
from gpufleet.preflight.run import preflight
from gpufleet.spec.loadtest import LoadTest
from gpufleet.spec.objects import ModelProfile

GIB = 2**30


def dense(layers, hidden, heads, kv_heads, inner, vocabulary, context, **more):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "torch_dtype": "bfloat16",
        **more,
    }


def latent(heads):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    return dense(61, 7168, heads, heads, 18432, 129280, 163840, model_type="deepseek_v3", **sizes, **FP8)


FP8 = {"quantization_config": {"quant_method": "fp8"}}
LLAMA_8B = dense(32, 4096, 32, 8, 14336, 128256, 131072)
LLAMA_70B = dense(80, 8192, 64, 8, 28672, 128256, 131072)
SMOLLM2 = dense(30, 576, 9, 3, 1536, 49152, 8192, tie_word_embeddings=True)
MOE_WEIGHTS = {
    "experts": {"F8_E4M3": 608 * GIB},
    "layers": {"F8_E4M3": 12 * GIB},
    "outer": {"BF16": 4 * GIB},
    "predictor": {"F8_E4M3": 16 * GIB},
}
DEEPSEEK_V3 = Checkpoint(config=latent(128), weights=MOE_WEIGHTS)
KIMI_K2 = Checkpoint(config=latent(64), weights=MOE_WEIGHTS)


def safetensors(**sizes):
    """The header of a file with tensors of these (type, bytes), and none of their data. `__` is a dot."""
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, (kind, size) in sizes.items():
        header[name.replace("__", ".")] = {
            "dtype": kind,
            "shape": [1],
            "data_offsets": [offset, offset + size],
        }
        offset += size
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


def llama_70b_fp8():
    """By file name. The index claims twice the true size, as some real ones do."""
    shards = {
        f"model-{n}.safetensors": safetensors(**{f"model__layers__{n}__mlp": ("F8_E4M3", 16 * GIB)})
        for n in range(4)
    } | {"model-4.safetensors": safetensors(lm_head__weight=("BF16", 4 * GIB))}
    index = {"metadata": {"total_size": 136 * GIB}, "weight_map": {f"of.{name}": name for name in shards}}
    texts = {"config.json": LLAMA_70B | FP8, "model.safetensors.index.json": index}
    return shards | {name: json.dumps(value).encode() for name, value in texts.items()}


def write_model(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return str(folder)


def case_of(hardware=None, known=None, *, version="0.32.0", draft=None, test=None, gate=False, **spec):
    """`known` is the model's config, or its Checkpoint."""
    profile = msgspec.convert(
        {"name": "p", "model": "org/model", "engine": {"version": version}, **spec}, ModelProfile
    )
    models = {profile.model: known, "org/draft": draft}
    case = Case(
        launch=resolve(profile, by_name(hardware or "h100")),
        hardware=by_name(hardware) if hardware else None,
        models={
            name: each if isinstance(each, Checkpoint) else Checkpoint(config=each)
            for name, each in models.items()
            if each is not None
        },
        load_tests=(LoadTest(name="load", **test),) if test else (),
        gating_test="load" if gate else None,
    )
    return profile, case


def findings(*arguments, **spec):
    return preflight(*case_of(*arguments, **spec))


def faults(*arguments, **spec):
    """The severity and id of each finding that is more than a note."""
    return [f"{each.severity} {each.id}" for each in findings(*arguments, **spec) if each.severity != "note"]


def only(id, *arguments, **spec):
    (found,) = [each for each in findings(*arguments, **spec) if each.id == id]
    return found
