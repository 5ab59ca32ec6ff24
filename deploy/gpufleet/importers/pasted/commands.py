"""Imports pasted text: each server that it starts, and each benchmark that it runs."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import PurePosixPath

from gpufleet.importers.argv import UNKNOWN, split_flags
from gpufleet.importers.draft import Draft, Spec
from gpufleet.importers.pasted.containers import Container, read_container
from gpufleet.importers.pasted.prose import Page
from gpufleet.importers.pasted.shell import Command, Shell
from gpufleet.importers.pasted.syntax import Parser, Statement
from gpufleet.importers.server import Server, add_server, server_of
from gpufleet.importers.shapes import parse_yaml
from gpufleet.importers.vllm_config import config_words, is_config
from gpufleet.importers.workloads import add_load_test, load_test_of, merged
from gpufleet.model.errors import InputError
from gpufleet.spec.located import Map

MAX_SERVERS = 64
_MAX_NESTING = 4

_RUNTIMES = ("docker", "podman", "nerdctl")
_SHELLS = ("bash", "sh", "zsh")
_PLAIN_WRAPPERS = (
    "sudo",
    "nohup",
    "env",
    "exec",
    "time",
    "timeout",
    "setsid",
    "stdbuf",
    "uv",
    "uvx",
    "conda",
)
_OTHER_WRAPPERS = ("numactl", "taskset", "srun", "nsys", "rocprof", "rocprofv3", "apptainer", "singularity")
_PROGRAM = re.compile(rf"vllm|python[\d.]*|{'|'.join((*_RUNTIMES, *_SHELLS))}")
_SERVER_MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.api_server")
# What a page does besides, and a user may have to do too.
_WORTH_A_NOTE = re.compile(
    r"pip3?|uv|git|apt(-get)?|hf|huggingface-cli|lm[_-]eval|sysctl|(rocm|amd|nvidia)-smi|ray|source|python.*"
)


class NoCommandError(Exception):
    """The text starts no server and runs no benchmark."""


@dataclass
class _Reader:
    draft: Draft
    parser: Parser
    servers: list[Server] = field(default_factory=list)
    places: list[str] = field(default_factory=list)  # where each server was found
    tests: list[Spec] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    entered: Container | None = None  # one that was started without a server: later commands run in it
    logged_in: bool = False
    launches: int = 0
    yaml_block: str = ""  # the page's only one, which stands for a --config file that it does not write
    refusals: list[InputError] = field(default_factory=list)
    doubtful: list[Command] = field(default_factory=list)

    def follow(
        self, statements: list[Statement], env: dict[str, str], box: Container | None, depth: int
    ) -> None:
        shell = Shell(self.draft, env)
        commands = shell.follow(statements)
        self.files |= shell.files
        for command in commands:
            self.read(command, box, depth)
        if unexported := shell.unexported_settings():
            self.draft.note(f"{', '.join(unexported)}: left out, because without `export` no server sees it")
        if shell.variables.unset:
            self.draft.note(f"used but never set: {', '.join('$' + name for name in shell.variables.unset)}")

    def read(self, command: Command, box: Container | None, depth: int) -> None:
        if depth > _MAX_NESTING:
            raise self.draft.error("the command is nested too deeply", command.line)
        command = self._unwrapped(command)
        program, words = PurePosixPath(command.words[0]).name, command.words[1:]
        if program.startswith("python"):
            program, words = _python_program(program, words)
        script = next((b for a, b in pairwise(words) if re.fullmatch(r"-[a-z]*c", a)), None)
        if program == "vllm":
            self._vllm(command._replace(words=words), box)
        elif program in _RUNTIMES:
            self._container(program, command._replace(words=words[words[:1] == ["container"] :]), depth)
        elif program == "eval" or (program in _SHELLS and script):
            text = " ".join(words) if program == "eval" else script or ""
            page = Page(text, self.parser, self.draft)
            statements = [each._replace(line=command.line) for each in page.statements(inline=False)]
            self.refusals += page.refusals
            self.follow(statements, command.env, box, depth + 1)
        elif program in ("hf", "huggingface-cli") and "login" in words:
            self.logged_in = True
        elif _WORTH_A_NOTE.fullmatch(program):
            self.draft.note(f"line {command.line}: the {program} command is left out")

    def _unwrapped(self, command: Command) -> Command:
        names = [PurePosixPath(word).name for word in command.words]
        if names[0] not in (*_PLAIN_WRAPPERS, *_OTHER_WRAPPERS) or names[1:2] == ["pip"]:
            return command
        start = next((index for index, name in enumerate(names) if _PROGRAM.fullmatch(name)), 0)
        if names[start : start + 2] == ["vllm", "vllm"]:  # conda run -n vllm vllm serve
            start += 1
        for name in sorted(set(names[:start]) & set(_OTHER_WRAPPERS)):
            self.draft.note(f"{name} is left out: gpufleet starts and places each replica itself")
        assigned = (word.partition("=") for word in command.words[:start] if re.match(r"[A-Za-z_]\w*=", word))
        return Command(command.words[start:], command.env | {k: v for k, _, v in assigned}, command.line)

    def _vllm(self, command: Command, box: Container | None) -> None:
        words = command.words
        self.launches += 1
        if words[:2] == ["bench", "serve"]:
            try:
                self.tests += filter(None, [load_test_of(words[2:], self.draft)])
            except InputError as refusal:
                self.refusals.append(refusal)
        elif words[:1] == ["bench"]:
            self.draft.note(
                f"line {command.line}: only `vllm bench serve` becomes a LoadTest; this is left out"
            )
        elif words[:1] == ["serve"]:
            positional, flags = split_flags(words[1:])
            named = "".join(positional[:1])
            # A sentence can start with these two words too.
            if "/" in named or UNKNOWN in named or (flags and len(positional) < 3):
                self.add(command, box)
            elif len(positional) == 1 and not named.endswith((".", ":", "?")):
                self.doubtful.append(command)

    def add(self, command: Command, box: Container | None) -> None:
        if len(self.servers) >= MAX_SERVERS:
            raise self.draft.error(f"starts more than {MAX_SERVERS} servers; paste fewer", command.line)
        box = box or self.entered
        env = (box.env if box else {}) | command.env | ({"HF_TOKEN": ""} if self.logged_in else {})
        where = replace(self.draft, source=f"{self.draft.source}:{command.line}", notes={})
        try:
            server = server_of(self._with_config(command.words[1:], where), env, where, where.choices.model)
        except InputError as refusal:  # the page may have other commands that can be imported
            self.refusals.append(refusal)
            return
        self.draft.notes |= where.notes
        if box:
            box.equip(server, self.draft)
        if server not in self.servers:
            self.servers.append(server)
            self.places.append(where.source)

    def drop_invalid(self) -> None:
        """One server that gives no valid profile must not cost the others."""
        for server, place in list(zip(self.servers, self.places, strict=True)):
            try:
                add_server(server, trial := Draft(place))
                trial.text()
            except InputError as refusal:
                self.servers.remove(server)
                self.refusals.append(refusal)

    def _with_config(self, words: list[str], draft: Draft) -> list[str]:
        """Puts in the flags of a --config file that the text itself writes. The command's own win."""
        if "--config" not in words[:-1]:
            return words
        at = words.index("--config")
        text = self.files.get(words[at + 1], self.yaml_block)
        data = None
        with suppress(InputError):
            data = parse_yaml(text, draft)
        if not isinstance(data, Map) or not is_config(data) or "$" in text:
            draft.note("the --config file is not read: import it by itself, or add it to `mounts`")
            return words
        rest = words[:at] + words[at + 2 :]
        model = rest[: bool(rest) and not rest[0].startswith("-")]
        return [*model, *config_words(data, draft), *rest[len(model) :]]

    def _container(self, runtime: str, command: Command, depth: int) -> None:
        if command.words[:1] not in (["run"], ["exec"]):
            return
        box = read_container(runtime, command.words[1:], command.env)
        words = [box.entrypoint, *box.command] if box.entrypoint else box.command
        if command.words[0] == "exec":
            if words:
                self.read(Command(words, box.env, command.line), None, depth + 1)
            return
        if box.entrypoint is None and words and _goes_to_entrypoint(box):
            words = ["vllm", "serve", *words[words[0] == "serve" :]]
        before = self.launches
        if words:
            self.read(Command(words, box.env, command.line), box, depth + 1)
        if before == self.launches:
            self.entered = box if re.search(r"vllm|rocm|cuda|torch|\0", box.image) else self.entered
        elif unpassed := sorted(name for name in command.env.keys() - box.env.keys() if "VLLM" in name):
            self.draft.note(f"{', '.join(unpassed)}: left out, because no -e passes it into the container")


def import_pasted(text: str, draft: Draft) -> None:
    reader = _read(text, draft, inline=False)
    if not reader.servers and not reader.refusals:
        draft.notes.clear()
        reader = _read(text, draft, inline=True)
    if not reader.servers and not reader.refusals and reader.doubtful:
        reader.add(reader.doubtful[0], None)
    if len(reader.servers) > 1:
        reader.drop_invalid()
    if reader.refusals and not reader.servers:
        raise reader.refusals[0]
    for refusal in reader.refusals:
        draft.note(f"left out: {refusal}")
    if not reader.servers and not reader.tests:
        raise NoCommandError
    names = [add_server(server, draft) for server in reader.servers]
    for spec in merged(reader.tests):
        add_load_test(spec, names[0] if names else "bench", draft)
    if not names:
        draft.note("the text starts no server, so there is no profile")


def _read(text: str, draft: Draft, *, inline: bool) -> _Reader:
    blocks = [part.partition("\n")[2] for part in text.split("```")[1::2] if re.match(r"ya?ml\s", part)]
    reader = _Reader(draft, Parser(draft), yaml_block=blocks[0] if len(blocks) == 1 else "")
    page = Page(text, reader.parser, draft)
    reader.follow(list(page.statements(inline=inline)), {}, None, 0)
    reader.refusals += page.refusals
    return reader


def _python_program(python: str, words: list[str]) -> tuple[str, list[str]]:
    """What a Python command line stands for."""
    for index, word in enumerate(words[:4]):
        rest = words[index + 1 :]
        if word in _SERVER_MODULES or word.endswith("entrypoints/openai/api_server.py"):
            return "vllm", ["serve", *rest]
        if word in ("vllm", "vllm.entrypoints.cli.main"):
            return "vllm", rest
        if word.endswith("benchmark_serving.py"):
            return "vllm", ["bench", "serve", *rest]
    return python, words


def _goes_to_entrypoint(box: Container) -> bool:
    """Whether the words after the image are for an entry point that is the server."""
    first = box.command[0]
    if first.startswith("-") or first == "serve":
        return "vllm" in box.image or any(flag.name == "model" for flag in split_flags(box.command)[1])
    is_program = _PROGRAM.fullmatch(PurePosixPath(first).name) or first in (*_PLAIN_WRAPPERS, "sleep", "tail")
    return not is_program and bool(re.search(r"vllm|\0", box.image)) and bool(re.search(r"[/\0]", first))
