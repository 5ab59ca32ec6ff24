"""The files that bring settings back after a reboot."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from .. import machine
from ..errors import HostError
from ..files import Json, write_atomically
from . import state as stored
from .cmdline import key_of
from .settings import RESET_METHODS

HEADER = "# Written by gpufleet from a HostProfile. Edits are overwritten.\n"
UNIT = "etc/systemd/system/gpufleet-tuning.service"
UNIT_LINK = "etc/systemd/system/multi-user.target.wants/gpufleet-tuning.service"
# These folders are read in order of name and the last value wins.
SYSCTL = "etc/sysctl.d/zz-gpufleet.conf"
MODPROBE = "etc/modprobe.d/zz-gpufleet.conf"
GRUB = "etc/default/grub.d/zz-gpufleet.cfg"
REBUILD_SECONDS = 900
REBUILDERS = {
    MODPROBE: (("update-initramfs", "-u", "-k", "all"), ("dracut", "-f", "--regenerate-all")),
    GRUB: (("update-grub",),),
}
UNIT_TEXT = """\
[Unit]
Description=Host and GPU settings for gpufleet
After=systemd-modules-load.service systemd-sysctl.service tuned.service nvidia-persistenced.service
Before=kubelet.service amd-metrics-exporter.service gpuagent.service

[Service]
Type=oneshot
ExecStart={command}
TimeoutStartSec=15min

[Install]
WantedBy=multi-user.target
"""


def bootloader_tool(root: Path) -> str | None:
    return next((name for name in ("grubby", "update-grub") if machine.find_program(root, name)), None)


def rival_module_option(root: Path) -> Json | None:
    """A reset method in a file that modprobe reads after ours."""
    rival = None
    for name in machine.names((root / MODPROBE).parent):
        if name.endswith(".conf") and name > Path(MODPROBE).name:
            text = machine.read((root / MODPROBE).with_name(name)) or ""
            for value in re.findall(
                r"^\s*options\s+amdgpu\s[^#\n]*?reset[-_]method=(\S+)", text, re.MULTILINE
            ):
                rival = {"file": f"/etc/modprobe.d/{name}", "value": value}
    return rival


def is_persisted(root: Path, state_dir: Path, state: Json) -> bool:
    files = _files(root, state_dir, state)
    return (
        not state["rebuilds"]
        and all(_holds(root / path, text) for path, text in files.items())
        and (root / UNIT_LINK).is_symlink() == (files[UNIT] is not None)
        and _grubby_edit(root, state) is None
    )


def persist(root: Path, state_dir: Path, state: Json) -> None:
    """Makes the files match `state`, and notes in it when the next boot will differ."""
    files = _files(root, state_dir, state)
    stale = {path: text for path, text in files.items() if not _holds(root / path, text)}
    grubby = _grubby_edit(root, state)
    state["rebuilds"] = sorted({*state["rebuilds"], *(stale.keys() & REBUILDERS.keys())})
    if grubby:
        state["addedArgs"] = list(dict.fromkeys(state["addedArgs"] + grubby.missing))
    if state["rebuilds"] or grubby:
        state["stagedBootId"] = machine.boot_id(root)
        stored.save(state_dir, state)  # so that a rebuild that is cut short is repeated
    for path, text in stale.items():
        if text is None:
            (root / path).unlink()
        else:
            write_atomically(root / path, text.encode())
    _enable_unit(root, enabled=files[UNIT] is not None)
    if UNIT in stale and machine.find_program(root, "systemctl"):
        machine.run(root, "systemctl", "daemon-reload")
    for source in state["rebuilds"]:
        _rebuild(root, source)
    state["rebuilds"] = []
    if grubby:
        machine.run(root, "grubby", "--update-kernel=ALL", *grubby.arguments())
        if _grubby_edit(root, state):
            raise HostError("grubby reported success, but the default boot entry did not change")


def _files(root: Path, state_dir: Path, state: Json) -> dict[str, str | None]:
    wanted = stored.wanted_in(state)
    host = wanted["host"]
    texts: dict[str, str] = {}
    if host or wanted["gpus"]:
        command = (state["python"], state_dir / "agent.pyz", "boot", "--root", root, "--state", state_dir)
        texts[UNIT] = UNIT_TEXT.format(command=" ".join(_unit_word(str(word)) for word in command))
    if "numaBalancing" in host:
        texts[SYSCTL] = f"kernel.numa_balancing = {int(host['numaBalancing'])}\n"
    if "resetMethod" in host:
        texts[MODPROBE] = f"options amdgpu reset_method={RESET_METHODS[host['resetMethod']]}\n"
    if "kernelArgs" in host and bootloader_tool(root) == "update-grub":
        texts[GRUB] = f'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX {" ".join(host["kernelArgs"])}"\n'
    return {path: HEADER + texts[path] if path in texts else None for path in (UNIT, SYSCTL, MODPROBE, GRUB)}


def _unit_word(word: str) -> str:
    if re.fullmatch(r"[\w./-]+", word):
        return word
    for special, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%"), ("$", "$$")):
        word = word.replace(special, escaped)
    return f'"{word}"'


def _holds(path: Path, text: str | None) -> bool:
    return not path.exists() if text is None else machine.read(path) == text.strip()


def _enable_unit(root: Path, enabled: bool) -> None:
    # The link that `systemctl enable` makes, which this way also works from a chroot.
    link = root / UNIT_LINK
    if not enabled:
        link.unlink(missing_ok=True)
    elif not link.is_symlink():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(f"../{link.name}")


def _rebuild(root: Path, source: str) -> None:
    for program, *arguments in REBUILDERS[source]:
        if machine.find_program(root, program):
            machine.run(root, program, *arguments, timeout=REBUILD_SECONDS)
            return


class EntryEdit(NamedTuple):
    """How grubby's default boot entry differs from what is wanted."""

    current: list[str]
    missing: list[str]
    retired: list[str]

    def arguments(self) -> list[str]:
        # grubby edits by key, which would drop the host's own `pci=` along with ours: give those again.
        keys = {key_of(argument) for argument in self.missing + self.retired}
        touched = [argument for argument in self.current if key_of(argument) in keys]
        kept = [argument for argument in touched if argument not in self.retired] + self.missing
        options = {"--remove-args": touched, "--args": kept}
        return [f"{option}={' '.join(words)}" for option, words in options.items() if words]


def _grubby_edit(root: Path, state: Json) -> EntryEdit | None:
    """None when the boot entry is right, or is not grubby's."""
    wanted = stored.wanted_in(state)["host"].get("kernelArgs", [])
    if not (wanted or state["addedArgs"]) or bootloader_tool(root) != "grubby":
        return None
    entry = re.search(r'^args="(.*)"$', machine.run(root, "grubby", "--info=DEFAULT"), re.MULTILINE)
    current = entry[1].split() if entry else []
    missing = [argument for argument in wanted if argument not in current]
    retired = [argument for argument in state["addedArgs"] if argument in current and argument not in wanted]
    return EntryEdit(current, missing, retired) if missing or retired else None
