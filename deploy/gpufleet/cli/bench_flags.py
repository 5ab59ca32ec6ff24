"""The flags of `gpufleet bench`. Those that describe the load are stored under LoadTest's field names."""

import argparse
import json
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from gpufleet.model.errors import InputError
from gpufleet.spec.loadtest import LoadTest
from gpufleet.spec.problems import nearest
from gpufleet.spec.units import seconds

LATENCIES = ("ttft", "tpot", "itl", "e2el", "client_queue_time", "e2el_including_client_queue")
TOKENIZER_FLAGS = ("tokenizer", "tokenizer_mode", "trust_remote_code", "skip_tokenizer_init")
_SAMPLING = ("top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
_MAX = 10_000_000


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `gpufleet bench --help`")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in arguments]
    if words[:1] == ["serve"] and not Path("serve").exists():  # pasted from `vllm bench serve ...`
        del words[0]
    parser = _parser()
    flags, rest = parser.parse_known_intermixed_args(words)
    known = re.findall(r"--[\w-]+", parser.format_help())
    lacking = [word.partition("=")[0] for word in rest if word.startswith("-")]
    if rest:
        hints = {flag: nearest(flag, known) for flag in lacking or rest}
        named = (f"{flag} (did you mean {hint}?)" if hint else flag for flag, hint in hints.items())
        parser.error(f"gpufleet bench does not have {', '.join(named)}")
    return flags


def apply_to(test: LoadTest, flags: argparse.Namespace) -> LoadTest:
    """The test, with whatever the flags say in place of its own fields."""
    given = {name: value for name, value in vars(flags).items() if value is not None}
    changes = {name: given[name] for name in LoadTest.__struct_fields__ if name in given}
    dataset = changes.get("dataset", test.dataset)
    if length := given.get("output_len", given.get(f"{dataset}_output_len")):
        changes["output_len"] = None if length == -1 else length
    if changes.get("request_rate") == math.inf:
        changes["request_rate"] = None
    if "goodput" in given:
        changes["goodput"] = dict(given["goodput"])
    sampling = {name: given[name] for name in (*_SAMPLING, "logprobs") if name in given}
    changes["extra_body"] = {**test.extra_body, **sampling, **given.get("extra_body", {})}
    if flags.endpoint:
        backend = "openai-chat" if "chat/completions" in flags.endpoint else "openai"
        if changes.setdefault("backend", backend) != backend:
            raise InputError(f"--endpoint {flags.endpoint} needs --backend {backend}")
    return msgspec.structs.replace(test, **changes)


def _parser() -> _Parser:
    parser = _Parser(
        prog="gpufleet bench",
        usage="%(prog)s [PATH... | URL] [flags]",
        description="Load-test a deployment, or any URL with the flags of `vllm bench serve`.",
        allow_abbrev=False,
    )
    parser.add_argument("paths", nargs="*", metavar="PATH", help="documents: a file, a folder or -")
    _deployment_flags(parser.add_argument_group("a deployment").add_argument)
    _server_flags(
        parser.add_argument_group("a URL (its key is read from OPENAI_API_KEY or VLLM_API_KEY)").add_argument
    )
    _prompt_flags(parser.add_argument_group("prompts").add_argument)
    _load_flags(parser.add_argument_group("load").add_argument)
    _result_flags(parser.add_argument_group("results").add_argument)
    return parser


def _deployment_flags(add: Callable[..., object]) -> None:
    add("--name", dest="deployment", help="the deployment, if the documents hold several")
    add("--pool", help="choose among the deployments of this pool")
    add("--load-test", metavar="NAME", help="the LoadTest to run; other flags override its fields")
    add("--job", action="store_true", help="send from a Kubernetes Job next to the pods")
    add("--offline", action="store_true", help="contact nothing but the pool, which is always so")


def _server_flags(add: Callable[..., object]) -> None:
    add("--base-url", metavar="URL", help="instead of --host and --port")
    add("--host", help="default: 127.0.0.1")
    add("--port", type=_whole(1, 65535), help="default: 8000")
    add("--endpoint", metavar="PATH", help="default: the backend's usual one")
    add("--model", help="default: the first that the server lists")
    add("--served-model-name", metavar="NAME", help="the name to send, where it is not --model")
    add("--header", nargs="+", action="extend", type=_pair, metavar="KEY=VALUE", help="more HTTP headers")
    add("--insecure", action="store_true", help="do not verify the server's certificate")
    add("--ready-check-timeout-sec", type=_number(0, 86400), metavar="S", help="wait for the server to start")
    for name in TOKENIZER_FLAGS:
        action = "store" if name.startswith("tokenizer") else "store_true"
        add(f"--{name.replace('_', '-')}", action=action, help="not needed: the server's tokenizer is used")


def _prompt_flags(add: Callable[..., object]) -> None:
    tokens = {"type": _whole(1, _MAX), "metavar": "N"}
    switch = {"action": "store_true", "default": None}
    add("--backend", type=_backend, help="openai (default), vllm, which is the same, or openai-chat")
    add("--dataset-name", dest="dataset", choices=("random", "sharegpt", "custom"), help="default: random")
    add("--dataset-path", metavar="FILE", help="a ShareGPT file, or JSONL for custom")
    add("--random-input-len", "--input-len", dest="input_len", **tokens, help="default: 1024")
    add("--random-output-len", **tokens, help="default: 128")
    add("--random-range-ratio", dest="range_ratio", type=_number(0, 0.999999), metavar="R", help="default: 0")
    add("--random-prefix-len", dest="prefix_len", type=_whole(0, _MAX), metavar="N", help="shared tokens")
    add("--sharegpt-output-len", **tokens, help="default: the length of each conversation's answer")
    add("--custom-output-len", type=_custom_length, metavar="N", help="default: 256; -1 takes each row's")
    add("--output-len", **tokens, help="for any data set")
    add("--skip-chat-template", **switch, help="send custom prompts as they are")
    add("--disable-shuffle", dest="shuffle", action="store_false", default=None, help="keep a file's order")
    add("--seed", type=_whole(0, 2**32 - 1), help="repeat the same prompts; default: fresh ones")
    add("--ignore-eos", **switch, help="always generate the full length")
    add("--temperature", type=_number(0, 1000), metavar="X", help="default: the server's")
    for name in _SAMPLING:
        kind = _whole(-1, _MAX) if name == "top_k" else _number(-1000, 1000)
        add(f"--{name.replace('_', '-')}", type=kind, metavar="X", help="default: the server's")
    add("--logprobs", type=_whole(0, _MAX), metavar="N", help="log-probabilities to ask for with each token")
    add("--extra-body", type=_json_object, metavar="JSON", help="more fields for each request")


def _load_flags(add: Callable[..., object]) -> None:
    add("--num-prompts", type=_whole(1, _MAX), metavar="N", help="default for a URL: 1000")
    add("--duration", type=_duration, metavar="TIME", help="send for this long, such as 90s or 10m")
    add("--max-concurrency", dest="concurrency", type=_whole(1, 10**6), metavar="N", help="default: no limit")
    add("--request-rate", type=_number(0.001, math.inf), metavar="X", help="requests a second; default: inf")
    add("--burstiness", type=_number(0.01, math.inf), metavar="X", help="1 (default) is Poisson, inf is even")
    add("--num-warmups", type=_whole(0, 100_000), metavar="N", help="unmeasured requests to send first")
    add("--workers", type=_whole(1, 256), metavar="N", help="processes or pods that share the sending")
    add("--itl-sample", type=_whole(1, 1024), metavar="N", help="time each token of only 1 stream in N")
    add("--stall-timeout", type=_duration, metavar="TIME", help="give up on a silent server; default: 2m")


def _result_flags(add: Callable[..., object]) -> None:
    add("-o", "--output", type=str.lower, choices=("text", "json"), default="text", help="default: text")
    add("--percentile-metrics", type=_latencies, metavar="LIST", help=f"any of {', '.join(LATENCIES)}")
    add("--metric-percentiles", dest="percentiles", type=_percentiles, metavar="LIST", help="default: 99")
    add("--goodput", nargs="+", action="extend", type=_limit, metavar="KEY:MS", help="for ttft, tpot or e2el")
    add("--gpus", type=_whole(1, 10**6), metavar="N", help="GPUs behind a URL, for the throughput of each")
    add("--metrics-file", metavar="FILE", help="write Prometheus metrics; - is standard output")
    add("--pushgateway", metavar="URL", help="send those metrics to a Prometheus Pushgateway")
    add("--save-result", action="store_true", help="write the result to a JSON file")
    add("--append-result", action="store_true", help="add it to that file as one more line")
    add("--save-detailed", action="store_true", help="include every request's times, text and error")
    add("--result-dir", metavar="DIR", help="default: the current folder")
    add("--result-filename", metavar="FILE", help="default: LABEL-RATEqps-concurrencyN-MODEL-DATE.json")
    add("--label", help="names the run in the result")
    add("--metadata", nargs="+", action="extend", type=_pair, metavar="KEY=VALUE", help="more result keys")
    add("--disable-tqdm", action="store_true", help="show no progress")


def _bounded(kind: Callable[[str], Any], what: str, low: float, high: float) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {what} from {low} to {high}, not {text!r}")

    return convert


def _whole(low: int, high: int) -> Callable[[str], Any]:
    return _bounded(int, "a whole number", low, high)


def _number(low: float, high: float) -> Callable[[str], Any]:
    return _bounded(float, "a number", low, high)


def _custom_length(text: str) -> Any:
    return -1 if text == "-1" else _whole(1, _MAX)(text)


def _percentiles(text: str) -> tuple[float, ...]:
    return tuple(map(_number(0, 100), text.split(",")))


def _latencies(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    if unknown := [name for name in names if name not in LATENCIES]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(LATENCIES)}")
    return names


def _backend(text: str) -> str:
    if text not in ("openai", "vllm", "openai-chat"):
        raise argparse.ArgumentTypeError(f"gpufleet has openai, vllm and openai-chat, but not {text!r}")
    return "openai" if text == "vllm" else text


def _duration(text: str) -> str:
    spelled = text if text[-1:].isalpha() else f"{text}s"
    if not (re.fullmatch(r"([0-9]{1,6}(\.[0-9]+)?(ms|s|m|h|d))+", spelled) and seconds(spelled)):
        raise argparse.ArgumentTypeError(f"must be a time such as 90, 90s or 1h30m, not {text!r}")
    return spelled


def _limit(text: str) -> tuple[str, float]:
    name, _, value = text.lower().partition(":")
    if name not in ("ttft", "tpot", "e2el"):
        raise argparse.ArgumentTypeError(f"must be ttft:MS, tpot:MS or e2el:MS, not {text!r}")
    return f"{name}Ms", _number(0, math.inf)(value)


def _pair(text: str) -> tuple[str, str]:
    key, found, value = text.partition("=")
    if not (key.strip() and found):  # the text is not quoted: a header can be a secret
        raise argparse.ArgumentTypeError("each value must be KEY=VALUE")
    return key.strip(), value.strip()


def _json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(
            f"must be a JSON object such as {json.dumps({'top_k': 5})}: {error}"
        ) from None
