"""A replica's systemd unit."""

from __future__ import annotations

from ..site import Site
from .command import launcher_command, process_environment, start_command
from .spec import ReplicaSpec, instance_name, stop_seconds

_ESCAPES = {"\\": "\\\\", '"': '\\"', "%": "%%", "\n": "\\n", "\r": "\\r", "\t": "\\t"}


def unit_name(pool: str, name: str) -> str:
    return f"{instance_name(pool, name)}.service"


def render_unit(site: Site, spec: ReplicaSpec) -> str:
    instance = instance_name(spec["pool"], spec["name"])
    needs = "network-online.target" + (" docker.service" if spec["runtime"] == "docker" else "")
    command = [*launcher_command(site, spec["name"]), "--", *start_command(site, spec)]
    lines = [
        "# Written by gpufleet. The next apply undoes any edit.",
        "[Unit]",
        f"Description=vLLM replica {spec['name']} of pool {spec['pool']}",
        f"Wants={needs}",
        f"After={needs} remote-fs.target gpufleet-tuning.service",
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        "Type=exec",
        *(f"Environment={_quoted(f'{k}={v}')}" for k, v in process_environment(site, spec).items()),
        *_bind_mounts(spec),
        "ExecStart=" + " ".join(_quoted(word).replace("$", "$$") for word in command),
        *_container_clean_up(spec, instance),
        "# vLLM exits with status 0 after a crash.",
        "Restart=always",
        "RestartSec=1",
        "# SIGTERM goes to the launcher alone, which drains the engine; SIGKILL goes to everything.",
        "KillMode=mixed",
        f"TimeoutStopSec={stop_seconds(spec)}",
        "LimitMEMLOCK=infinity",
        "LimitNOFILE=1048576",
        "TasksMax=infinity",
        f"SyslogIdentifier={instance}",
        "",
        "[Install]",
        "WantedBy=multi-user.target",
    ]
    return "\n".join(lines) + "\n"


def _bind_mounts(spec: ReplicaSpec) -> list[str]:
    if spec["runtime"] != "process":
        return []
    return [
        ("BindReadOnlyPaths=" if mount.get("readOnly") else "BindPaths=")
        + f"{_quoted(mount['host'])}:{_quoted(mount['path'])}"
        for mount in spec["mounts"]
    ]


def _container_clean_up(spec: ReplicaSpec, instance: str) -> list[str]:
    """A container lives outside the unit's cgroup, and would outlast a launcher that was killed."""
    if spec["runtime"] == "process":
        return []
    return [f"ExecStopPost=-/bin/sh -c '{spec['runtime']} rm --force {instance} >/dev/null 2>&1'"]


def _quoted(word: str) -> str:
    return '"' + "".join(_ESCAPES.get(character, character) for character in word) + '"'
