"""Reads `docker run` and `docker exec`: what they give the server, and what they start."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gpufleet.importers.argv import UNKNOWN
from gpufleet.importers.draft import Draft, Spec, present
from gpufleet.importers.secrets import holds_secret
from gpufleet.importers.server import Server, follow_image
from gpufleet.spec.writer import Inline

_SWITCHES = {
    *("--detach", "--interactive", "--tty", "--rm", "--privileged", "--init", "--read-only", "--replace"),
    *("--publish-all", "--no-healthcheck", "--oom-kill-disable", "--quiet", "--sig-proxy", "--env-host"),
}
_SHORT = {"e": "--env", "v": "--volume", "p": "--publish"}
# gpufleet names, connects and restarts its containers, and gives them their GPUs and shared memory.
_PROVIDED = {
    *("--detach", "--interactive", "--tty", "--rm", "--name", "--restart", "--network", "--net", "--ipc"),
    *("--device", "--group-add", "--runtime", "--gpus", "--replace"),
}


@dataclass
class Container:
    runtime: str
    image: str = ""
    entrypoint: str | None = None
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    options: list[tuple[str, str]] = field(default_factory=list)

    def equip(self, server: Server, draft: Draft) -> None:
        server.runtime = "podman" if self.runtime == "podman" else "docker"
        if UNKNOWN in self.image or holds_secret(self.image):
            draft.note("the image is left out: the text does not give it")
        else:
            server.image = self.image
            follow_image(server)
        inside, others = str(server.port or 8000), []
        for option, value in self.options:
            if option in ("--volume", "--mount"):
                server.mounts += _mounts(option, value, draft)
            elif option == "--publish":
                _publish(server, value, inside)
            elif option == "--shm-size" and (
                size := re.fullmatch(r"([1-9][0-9]{0,6})([mg])b?", value.lower())
            ):
                server.shm_size = f"{size[1]}{size[2].upper()}i"
            elif option == "--gpus" and "device=" in value and UNKNOWN not in value:
                server.masks.append("--gpus " + value.strip('"'))
            elif option not in _PROVIDED:
                others.append(option)
        if others:
            listed = ", ".join(dict.fromkeys(others))
            draft.note(
                f"{self.runtime}'s {listed}: left out; what is needed goes in a deployment's container.args"
            )


def read_container(runtime: str, words: list[str], outside: Mapping[str, str]) -> Container:
    """From the words after `run` or `exec`. For `exec`, the image is the container's name."""
    # An unset $DOCKER_ARGS is nothing. An unset $IMAGE still holds the image's place.
    pairs = zip(["", *words], words, [*words[1:], ""], strict=False)
    rest = (word for before, word, after in pairs if word != UNKNOWN or not _is_filler(before, after))
    container = Container(runtime)
    for word in rest:
        if not word.startswith("-"):
            container.image, container.command = word, list(rest)
            break
        option, value = _option(word, rest)
        if option == "--env":
            name, equals, given = value.partition("=")
            if name.isidentifier():
                container.env[name] = given if equals else outside.get(name, UNKNOWN)
        elif option == "--entrypoint":
            container.entrypoint = value
        else:
            container.options.append((option, value))
    return container


def _is_filler(before: str, after: str) -> bool:
    is_value = (
        before.startswith("-") and "=" not in before and before not in _SWITCHES and before.strip("-dit")
    )
    return not is_value and (after in _PROVIDED or after in ("-e", "-v", "-p") or "vllm/" in after)


def _option(word: str, rest: Iterator[str]) -> tuple[str, str]:
    if word.startswith("--"):
        option, equals, value = word.partition("=")
        return option, value if equals or option in _SWITCHES else next(rest, "")
    letters = word[1:].lstrip("ditPq")  # the short options that take no value
    if not letters:
        return "--interactive", ""
    return _SHORT.get(letters[0], f"-{letters[0]}"), letters[1:].removeprefix("=") or next(rest, "")


def _publish(server: Server, value: str, inside: str) -> None:
    found = re.fullmatch(r"(?:([0-9.]+):)?([0-9]{1,5}):([0-9]+)(/tcp)?", value)
    if found and found[3] == inside:
        server.listen, server.port = found[1] or server.listen, int(found[2])


def _mounts(option: str, value: str, draft: Draft) -> list[Spec]:
    if option == "--mount":
        fields = {key: given for key, _, given in (part.partition("=") for part in value.split(","))}
        host = fields.get("source", fields.get("src", ""))
        path = fields.get("target", fields.get("dst", fields.get("destination", "")))
        read_only = any(fields.get(key) in ("", "true", "1") for key in ("readonly", "ro"))
    else:
        host, path, modes, *_ = [*value.split(":"), "", ""]
        read_only = "ro" in modes.split(",")
    if ".cache/huggingface" in path:
        draft.note("the mount of the Hugging Face cache is left out: weights go to the Pool's weightCache")
    elif not (host.startswith("/") and path.startswith("/")) or UNKNOWN in value:
        draft.note(f"the mount at {path or host} is left out: add it to `mounts` with an absolute host path")
    else:
        mount = {"host": host, "path": None if path == host else path, "readOnly": read_only or None}
        return [Inline(present(mount))]
    return []
