"""Reaches hosts with ansible-runner and the gpufleet_agent role."""

import base64
import hashlib
import json
import os
import shlex
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

import ansible_runner
import msgspec

from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError, InputError, TransientError
from gpufleet.model.hosts import LOCAL_HOST
from gpufleet.model.retry import retry_transient
from gpufleet.spec.objects import Pool, SshHosts
from gpufleet.targets.archive import agent_archive
from gpufleet.targets.hosts.transport import Reply, Secrets, is_repeatable, was_dropped

_FORKS = 32
# A read from a wedged GPU never returns, and one such host must not hold up a look at the whole pool.
_LOOK_SECONDS = 120
# Without these, a host that loses power in the middle of a call would hold it for ever.
KEEP_ALIVE = ("-o", "ServerAliveInterval=10", "-o", "ServerAliveCountMax=3")

# A run is short and makes little garbage, so collecting it would only slow the start.
_ANSIBLE_PLAYBOOK = "import gc; gc.disable(); from ansible.cli.playbook import main; gc.freeze(); main()"

_ROLE_VARIABLES = {
    "gpufleet_agent_request": "{{ gpufleet_requests[inventory_hostname] | default(gpufleet_request) }}",
    "gpufleet_agent_secrets": "{{ gpufleet_secrets[inventory_hostname] | default('{}') }}",
    "gpufleet_agent_check": False,
    "gpufleet_agent_login": {
        "host": "{{ ansible_host | default(inventory_hostname) }}",
        "port": "{{ ansible_port | default('', true) | string }}",
        "user": "{{ ansible_user | default('', true) }}",
        "key": "{{ ansible_ssh_private_key_file | default(ansible_private_key_file) | default('', true) }}",
        "args": "{{ ansible_ssh_common_args | default('', true) }} "
        "{{ ansible_ssh_extra_args | default('', true) }}",
    },
}


class AnsibleTransport:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._secret_variables: set[str] = set()
        for field in ("inventory", "config"):
            path = getattr(pool.ssh, field, None)
            if path and not Path(path).exists():
                raise InputError(f"pool {pool.name}: ssh.{field}: {path} does not exist")

    def withhold(self, variables: Collection[str]) -> None:
        self._secret_variables.update(variables)

    def ask_all(self, request: Json, without: Collection[str] = ()) -> dict[str, Reply]:
        pattern = self._pool.ssh.group if self._pool.ssh else LOCAL_HOST
        repeatable = is_repeatable(request)
        variables = {"gpufleet_request": json.dumps(request), "gpufleet_timeout": str(_LOOK_SECONDS)}
        replies = self._run([pattern, *(f"!{host}" for host in without)], variables, lambda _: repeatable)
        if not replies and not without:
            raise InputError(
                f'pool {self._pool.name}: the inventory has no host in "{pattern}"; check ssh.group'
            )
        return replies

    def ask(self, requests: Mapping[str, Json], secrets: Mapping[str, Secrets]) -> dict[str, Reply]:
        if not requests:
            return {}
        variables = {
            "gpufleet_requests": {host: json.dumps(request) for host, request in requests.items()},
            "gpufleet_secrets": {host: json.dumps(values) for host, values in secrets.items()},
        }
        replies = self._run(sorted(requests), variables, lambda host: is_repeatable(requests[host]))
        gone = Reply(error="it is no longer in the inventory", unreachable=True)
        return {host: replies.get(host, gone) for host in requests}

    def _run(
        self, hosts: str | list[str], variables: Json, may_repeat: Callable[[str], bool]
    ) -> dict[str, Reply]:
        """Asks again where a connection was dropped. A host that is down is not waited for twice."""
        replies: dict[str, Reply] = {}

        @retry_transient
        def attempt() -> None:
            nonlocal hosts
            replies.update(self._run_once(hosts, variables))
            hosts = [
                host
                for host, reply in replies.items()
                if reply.unreachable and was_dropped(str(reply.error)) and may_repeat(host)
            ]
            if hosts:
                raise TransientError

        with suppress(TransientError):  # the last replies say what went wrong
            attempt()
        return replies

    def _run_once(self, hosts: str | list[str], variables: Json) -> dict[str, Reply]:
        replies: dict[str, Reply] = {}
        output: list[str] = []

        def on_event(event: Json) -> bool:
            if reply := _reply(event):
                replies[event["event_data"]["host"]] = reply
            elif event.get("stdout"):
                output.append(event["stdout"])
            return False  # keeps the event off the disk

        # A fresh folder each time, because the runner would bring back the last run's variables.
        with tempfile.TemporaryDirectory(prefix="gpufleet-", dir=_memory_folder()) as name:
            folder = Path(name)
            config = self._configure(folder, hosts, variables)
            runner = ansible_runner.Runner(config, event_handler=on_event, cancel_callback=lambda: False)
            runner.run()
        if runner.rc and not replies:
            said = " ".join(" ".join(output).split())[-600:]
            failure = InputError if "parse inventory" in said else FleetError
            raise failure(f"pool {self._pool.name}: Ansible failed: {said}")
        return dict(sorted(replies.items()))

    def _configure(self, folder: Path, hosts: str | list[str], variables: Json) -> Any:
        ssh = self._pool.ssh
        play = {
            "hosts": "{{ gpufleet_hosts }}",
            "gather_facts": False,
            "timeout": "{{ gpufleet_timeout | default(0) | int }}",
            "become": ssh is not None and ssh.become,
            "vars": _ROLE_VARIABLES,
            "roles": ["gpufleet_agent"],
            # A local pool's engines are meant to find what the user's shell finds.
            "environment": {} if ssh else {"PATH": "{{ gpufleet_path }}"},
        }
        variables = {
            "gpufleet_hosts": hosts,
            "gpufleet_requests": {},
            "gpufleet_request": "",
            "gpufleet_secrets": {},
            "gpufleet_path": os.environ.get("PATH", os.defpath),
            "gpufleet_agent_archive": base64.b64encode(agent_archive()).decode(),
            **variables,
        }
        local = {"ansible_connection": "local", "ansible_python_interpreter": sys.executable}
        files = {
            "play.json": [play],
            "vars.json": _as_plain_text(variables),
            "local.json": {"all": {"hosts": {LOCAL_HOST: local}}},
        }
        for name, content in files.items():
            (folder / name).touch(mode=0o600)
            (folder / name).write_text(json.dumps(content))
        config = ansible_runner.RunnerConfig(
            private_data_dir=str(folder),
            project_dir=str(folder),
            playbook="play.json",
            cmdline=shlex.join(["-i", ssh.inventory if ssh else "local.json", "-e", "@vars.json"]),
            envvars=_SETTINGS | _paths() | (_ssh_settings(ssh) if ssh else {}),
            settings={"pexpect_timeout": 0.05, "suppress_output_file": True},
            suppress_env_files=True,
            quiet=True,
        )
        config.prepare()
        config.command[:1] = [sys.executable, "-P", "-Wignore", "-c", _ANSIBLE_PLAYBOOK]
        config.suppress_ansible_output = True
        for name in self._secret_variables:
            config.env.pop(name, None)
        return config


_SETTINGS = {
    "ANSIBLE_HOST_KEY_CHECKING": "True",  # the runner turns it off otherwise
    "ANSIBLE_PIPELINING": "True",  # so that no module, with its secrets, is written to a host's disk
    "ANSIBLE_NO_TARGET_SYSLOG": "True",
    "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "True",
    "ANSIBLE_HOST_PATTERN_MISMATCH": "ignore",
    "ANSIBLE_FORKS": str(_FORKS),
    "ANSIBLE_INTERNAL_POLL_INTERVAL": "0.05",  # the default keeps a core busy while a model loads
    "ANSIBLE_NOCOLOR": "True",
    "ANSIBLE_VERBOSITY": "0",
    "LC_ALL": "C.UTF-8",  # Ansible refuses the locales that cron and bare containers have
    # ssh must fail on an unknown host key, not wait for an answer that nobody can give.
    "SSH_ASKPASS": "/bin/false",
    "SSH_ASKPASS_REQUIRE": "force",
}


def _paths() -> dict[str, str]:
    return {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
        "ANSIBLE_ROLES_PATH": str(resources.files("gpufleet.roles")),
    }


def _ssh_settings(ssh: SshHosts) -> dict[str, str]:
    # Ansible names a shared connection by the host's alias, which can mean another machine in another pool.
    site = hashlib.sha256(f"{ssh.inventory}\0{ssh.config}".encode()).hexdigest()[:8]
    settings = {
        "ANSIBLE_SSH_EXTRA_ARGS": shlex.join([*KEEP_ALIVE, *(["-F", ssh.config] if ssh.config else [])]),
        "ANSIBLE_SSH_CONTROL_PATH_DIR": f"~/.ansible/cp/gpufleet-{site}",
    }
    beside_inventory = Path(ssh.inventory).parent / "ansible.cfg"
    if "ANSIBLE_CONFIG" not in os.environ and beside_inventory.is_file():
        settings["ANSIBLE_CONFIG"] = str(beside_inventory)
    return settings


def _memory_folder() -> str | None:
    """Secrets pass through a file, which had better not touch a disk."""
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def _as_plain_text(value: Any) -> Any:
    """Ansible treats every other string as a template."""
    if isinstance(value, dict):
        return {key: _as_plain_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_plain_text(item) for item in value]
    return {"__ansible_unsafe": value}


def _reply(event: Json) -> Reply | None:
    result = event.get("event_data", {}).get("res", {})
    if event.get("event") == "runner_on_ok":
        return msgspec.convert(
            {**json.loads(base64.b64decode(result["reply"])), "login": result["login"]}, Reply
        )
    if "timedout" in result:
        return Reply(error=f"no answer in {_LOOK_SECONDS} s; a GPU or its driver may hang", unreachable=True)
    if event.get("event") in ("runner_on_failed", "runner_on_unreachable"):
        said = " ".join(f"{result.get('msg', '')} {result.get('module_stderr', '')}".split())
        said = said.removeprefix("Task failed: ").removeprefix("Failed to connect to the host via ssh: ")
        return Reply(error=said[-600:], unreachable=event["event"] == "runner_on_unreachable")
    return None
