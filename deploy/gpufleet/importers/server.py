"""One vLLM server as a source describes it, sorted into what a profile and a deployment each hold."""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpufleet.engine.catalogue import nearest_catalogues
from gpufleet.engine.command import as_text
from gpufleet.engine.version import parse_version
from gpufleet.importers.argv import MAX_SETTINGS, UNKNOWN, Flag, args_of, split_flags, typed_value
from gpufleet.importers.draft import Draft, Spec, model_stem, present
from gpufleet.importers.secrets import SECRET_FLAGS, holds_secret, names_secret, secret_variable
from gpufleet.model.errors import InputError
from gpufleet.spec.flags import GPU_MASKS
from gpufleet.spec.writer import Inline


@dataclass
class Server:
    model: str
    args: dict[str, Any] = field(default_factory=dict)
    env: dict[str, Any] = field(default_factory=dict)
    image: str | None = None
    mounts: list[Spec] = field(default_factory=list)
    # The deployment's part.
    port: int | None = None
    listen: str | None = None
    secrets: list[str] = field(default_factory=list)
    masks: list[str] = field(default_factory=list)
    shm_size: str | None = None
    runtime: str | None = None

    def profile(self) -> Spec:
        engine = present({"image": self.image})
        return {
            "model": self.model,
            "engine": engine,
            "args": self.args,
            "env": self.env,
            "mounts": self.mounts,
        }

    @property
    def needs_deployment(self) -> bool:
        return bool(self.port or self.listen or self.secrets or self.masks or self.shm_size)


def multi_node(draft: Draft, what: str, advice: str = "") -> InputError:
    refusal = f"{what} is multi-node, and gpufleet runs each replica on one host"
    return draft.error(f"{refusal}; {advice}" if advice else refusal)


def server_of(words: Sequence[str], env: Mapping[str, str], draft: Draft, model: str | None = None) -> Server:
    """From the words after `vllm serve`. A `model` replaces the one that they name."""
    positional, flags = split_flags(words)
    named = [flag.values[0] for flag in flags if flag.name == "model" and flag.values]
    leading = [positional.pop(0)] if positional and not (named and positional[0] == UNKNOWN) else []
    found = next(iter(leading or named[-1:]), None) or _model_after_flags(flags)
    if stray := [word for word in positional if UNKNOWN not in word]:
        draft.note(f"{len(stray)} word(s) of the command belong to no flag, and are left out")
    server = Server(_usable_model(model or found, draft))
    server.args = args_of((flag for flag in flags if flag.name != "model"), draft)
    if len(env) > MAX_SETTINGS:
        raise draft.error(f"a server has more than {MAX_SETTINGS} variables")
    secrets = [value for flag in flags if flag.name in SECRET_FLAGS for value in flag.values]
    secrets += [value for name, value in env.items() if secret_variable(name, value)]
    _require_plain_server(server.args, draft)
    _sort_flags(server, secrets, draft)
    _sort_variables(server, env, secrets, draft)
    for name, value in ({f"--{flag}": each for flag, each in server.args.items()} | server.env).items():
        if isinstance(value, str) and value.startswith("~/"):
            draft.note(f"{name} starts with ~, which no shell will expand: write the absolute path")
    return server


def add_deployment(server: Server, profile: str, draft: Draft) -> None:
    pool = draft.choices.pool or _local_pool(server, profile, draft)
    spec = {
        "profile": profile,
        "pool": pool,
        "port": server.port,
        "listen": server.listen,
        "secrets": {name: Inline(env=name) for name in server.secrets},
        "container": Inline(present({"shmSize": server.shm_size})),
    }
    draft.add("ModelDeployment", profile, spec, about={"gpu-mask": " ".join(server.masks)})
    for name in server.secrets:
        draft.note(f"{name} is now a secret reference, and no value was copied: export it before apply")
    for mask in server.masks:
        draft.note(
            f"{mask} is only an annotation of the deployment, because GPU numbers differ between hosts. "
            "gpufleet picks free GPUs; to pin them, put addresses from `gpufleet facts` in placement.gpus"
        )


def add_server(
    server: Server, draft: Draft, *, requires: Spec | None = None, about: Spec | None = None
) -> str:
    """A profile, and a deployment if there is anything for it to say."""
    spec = {"model": server.model, "engine": None, "requires": requires} | server.profile()
    name = draft.add("ModelProfile", model_stem(server.model), spec, about=about)
    if server.needs_deployment or draft.choices.pool:
        add_deployment(server, name, draft)
    return name


def note_deployment_part(server: Server, draft: Draft) -> None:
    """For sources that give many profiles and no deployment."""
    parts = [
        *["--port"] * bool(server.port),
        *["--host"] * bool(server.listen),
        *server.masks,
        *server.secrets,
    ]
    for part in parts:
        draft.note(f"{part} is left out: it belongs in a ModelDeployment")


def follow_image(server: Server) -> None:
    """Before `optimization-level` was a flag, -O3 set a key of the compilation config."""
    tag = re.search(r"vllm/vllm-openai[\w-]*:(v[0-9.]+)", server.image or "")
    if not tag or "optimization-level" not in server.args:
        return
    flags, args = nearest_catalogues(parse_version(tag[1]))[-1].flags, server.args
    if "optimization-level" not in flags:
        key = "mode" if "compilation-config.mode" in flags else "level"
        level, whole = args.pop("optimization-level"), args.get("compilation-config", {})
        if isinstance(whole, dict) and not any(name.startswith("compilation-config.") for name in args):
            args["compilation-config"] = {key: level} | whole
        else:
            args[f"compilation-config.{key}"] = level


def _local_pool(server: Server, profile: str, draft: Draft) -> str:
    draft.note("the deployment runs on this machine; give --pool to name a Pool of your own")
    runtime = (server.runtime or "podman") if server.image else "process"
    return draft.add("Pool", profile, {"local": Inline(runtime=runtime)}, suffix="local")


def _model_after_flags(flags: list[Flag]) -> str | None:
    for flag in reversed(flags):
        if len(flag.values) > 1 and "/" in flag.values[-1]:
            return flag.values.pop()
    return None


def _usable_model(model: str | None, draft: Draft) -> str:
    if not model or UNKNOWN in model or model in ("...", "\u2026"):
        raise draft.error("the text does not say which model to serve; give it with --model")
    if model.startswith((".", "~")):
        raise draft.error(f"the model {model} is a relative path; give its absolute path with --model")
    if holds_secret(model):
        raise draft.error("the model's name holds a secret; give another with --model")
    return model


def _require_plain_server(args: Spec, draft: Draft) -> None:
    local_copies = args.get("data-parallel-size-local", args.get("data-parallel-size"))
    if args.get("nnodes", 1) != 1 or args.get("headless") or local_copies != args.get("data-parallel-size"):
        raise multi_node(draft, "the command")
    if args.get("omni"):
        raise draft.error("--omni needs vLLM-Omni, which gpufleet does not run")


def _sort_flags(server: Server, secrets: list[str], draft: Draft) -> None:
    args = server.args
    server.secrets += [
        variable for flag, variable in SECRET_FLAGS.items() if args.pop(flag, None) is not None
    ]
    if (port := args.pop("port", None)) is not None:
        if type(port) is not int or not 0 < port < 2**16:
            raise draft.error("--port must be a number from 1 to 65535")
        server.port = port
    if (host := args.pop("host", None)) is not None:
        try:
            server.listen = str(ipaddress.ip_address("127.0.0.1" if host == "localhost" else str(host)))
        except ValueError:
            draft.note("--host is left out: a deployment's `listen` takes an IP address")
    if args.pop("uds", None):
        draft.note("--uds is left out: gpufleet serves on a TCP port")
    for name, value in list(args.items()):
        if holds_secret(as_text(value), secrets) or (names_secret(name) and not isinstance(value, bool)):
            draft.note(f"--{name} is left out: its value holds a secret")
            del args[name]
        elif isinstance(value, str) and re.fullmatch(r"[^/\s]\S{0,200}\.(jinja2?|py|json)", value):
            draft.note(f"--{name} names the file {value}: unless the image has it, add it to `mounts`")


def _sort_variables(server: Server, env: Mapping[str, str], secrets: list[str], draft: Draft) -> None:
    for name, value in env.items():
        if name in GPU_MASKS and UNKNOWN not in value and not holds_secret(value):
            server.masks += [f"{name}={value}"] * (value != "all")
        elif name not in GPU_MASKS and (secret := secret_variable(name, value)):
            server.secrets += [secret] * (secret not in server.secrets)
        elif holds_secret(value, secrets):
            draft.note(f"{name} is left out: its value holds a secret")
        elif UNKNOWN in value:
            draft.note(f"{name} is left out: the text does not give its value")
        elif name == "VLLM_PORT":
            draft.note("VLLM_PORT is left out: replicas would clash on it")
        else:
            server.env[name] = number if type(number := typed_value(value)) is int else value
