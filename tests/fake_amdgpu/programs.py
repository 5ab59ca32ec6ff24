"""The programs that tuning runs, acting on a FakeHost. They refuse what the real ones would."""

import re
import subprocess
import uuid

from tests.fake_amdgpu.model import BOOT_ARGS

FAMILY_PROGRAMS = {"debian": ("update-grub", "update-initramfs"), "rhel": ("grubby", "dracut")}
NVIDIA_LOWEST_CAP = 200


class ExitError(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


def installed(host):
    nvidia = () if all(gpu.is_amd for gpu in host.gpus) else ("nvidia-smi",)
    return ("modprobe", "systemctl", "systemd-run", *FAMILY_PROGRAMS.get(host.family, ()), *nvidia)


def run(host, name, arguments):
    """The exit status, standard output and standard error."""
    line = " ".join([name, *arguments])
    host.commands.append(line)
    for start, message in host.broken.items():
        if line.startswith(start):
            return 1, "", message
    try:
        if name == "nvidia-smi" and arguments[0].startswith("--query"):
            return 0, _nvidia_query(host, arguments), ""
        with host.changing():
            return 0, PROGRAMS[name](host, arguments) or "", ""
    except ExitError as error:
        return error.status, "", error.message


def _expect(arguments, *forms):
    if " ".join(arguments) not in forms:
        raise ExitError(2, f"unrecognized arguments: {arguments}")


def _modprobe(host, arguments):
    _expect(arguments, "amdgpu", "-r amdgpu")
    if "-r" in arguments:
        if host.processes:
            raise ExitError(1, "modprobe: FATAL: Module amdgpu is in use.")
        host.unload()
    elif not host.loaded:
        host.load(host.config("etc/modprobe.d"))


def _initramfs(flags):
    def rebuild(host, arguments):
        _expect(arguments, flags)
        (host.root / "boot/initramfs").write_text(host.config("etc/modprobe.d"))

    return rebuild


def _update_grub(host, arguments):
    _expect(arguments, "")
    script = 'for f in etc/default/grub.d/*.cfg; do [ -e "$f" ] && . "./$f"; done; echo $GRUB_CMDLINE_LINUX'
    environment = {"GRUB_CMDLINE_LINUX": BOOT_ARGS}
    line = subprocess.check_output(["/bin/sh", "-c", script], cwd=host.root, env=environment, text=True)
    (host.root / "boot/entry").write_text(line.strip())


def _grubby(host, arguments):
    entry = host.stored("boot/entry").split()
    if arguments == ["--info=DEFAULT"]:
        return f'index=0\nkernel="/boot/vmlinuz"\nargs="{" ".join(entry)}"\n'
    options = dict(argument.split("=", 1) for argument in arguments)
    if options.pop("--update-kernel", None) != "ALL" or not options.keys() <= {"--args", "--remove-args"}:
        raise ExitError(2, f"unrecognized arguments: {arguments}")
    added, removed = (options.get(option, "").split() for option in ("--args", "--remove-args"))
    replaced = {argument.partition("=")[0] for argument in added}
    kept = [one for one in entry if one not in removed and one.partition("=")[0] not in {*replaced, *removed}]
    (host.root / "boot/entry").write_text(" ".join(kept + added))
    return None


def _systemd_run(host, arguments):
    _expect([argument for argument in arguments if not argument.startswith("--")], "systemctl reboot")
    host.boot()


def _nvidia_set(host, arguments):
    request = re.fullmatch(r"-i (\S+) (-pm|-pl) ([\d.]+)", " ".join(arguments))
    if not request:
        raise ExitError(2, "Invalid combination of input arguments.")
    gpu = next((gpu for gpu in host.gpus if request[1] in (gpu.pci, _uuid(gpu)) and not gpu.is_amd), None)
    if gpu is None:
        raise ExitError(6, "No devices were found")
    value = float(request[3])
    if request[2] == "-pm":
        gpu.persistence = bool(value)
    elif not NVIDIA_LOWEST_CAP <= value <= gpu.product.watts:
        raise ExitError(2, f"Provided power limit {value:.2f} W is not a valid power limit")
    elif "power.limit" not in host.ignored:
        gpu.cap = value
    if not gpu.persistence:  # the driver unloads as the tool, its last client, exits
        gpu.cap = gpu.product.watts


def _nvidia_query(host, arguments):
    _expect(arguments[1:], "--format=csv,noheader,nounits")
    subject, _, fields = arguments[0].partition("=")
    gpus = [gpu for gpu in host.gpus if not gpu.is_amd]
    if subject == "--query-gpu":
        rows = [_nvidia_gpu(gpu, index) for index, gpu in enumerate(gpus)]
    else:
        held = ((pid, host.gpu(pci)) for pid, process in host.processes.items() for pci, _ in process.devices)
        rows = [{"pid": pid, "gpu_uuid": _uuid(gpu)} for pid, gpu in held if gpu in gpus]
    try:
        return "".join(", ".join(str(row[field]) for field in fields.split(",")) + "\n" for row in rows)
    except KeyError as error:
        raise ExitError(2, f"Field {error} is not a valid field to query.") from error


def _nvidia_gpu(gpu, index):
    return {
        "index": index,
        "name": "NVIDIA H100 80GB HBM3",
        "uuid": _uuid(gpu),
        "pci.bus_id": f"0000{gpu.pci.upper()}",
        "pci.device_id": f"0x{gpu.product.device_id:04X}10DE",
        "compute_cap": "9.0",
        "driver_version": "590.48.01",
        "vbios_version": "96.00.74.00.01",
        "memory.total": gpu.product.vram // 2**20,
        "memory.used": 0,
        "persistence_mode": "Enabled" if gpu.persistence else "Disabled",
        "mig.mode.current": "Enabled" if gpu.mig else "Disabled",
        "power.draw": "71.50",
        "power.limit": f"{gpu.cap:.2f}",
        "power.min_limit": f"{NVIDIA_LOWEST_CAP:.2f}",
        "power.max_limit": f"{gpu.product.watts:.2f}",
        "power.default_limit": f"{gpu.product.watts:.2f}",
        "temperature.gpu": 33,
        "temperature.memory": "N/A",
        "utilization.gpu": "[N/A]" if gpu.mig else 0,
        "clocks_event_reasons.active": "0x0000000000000001",
        "clocks.current.sm": 345,
        "clocks.max.sm": 1980,
        "clocks.current.memory": 2619,
        "ecc.errors.corrected.volatile.total": 0,
        "ecc.errors.uncorrected.volatile.total": gpu.uncorrectable,
    }


def _uuid(gpu):
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, gpu.pci)}"


PROGRAMS = {
    "modprobe": _modprobe,
    "update-initramfs": _initramfs("-u -k all"),
    "dracut": _initramfs("-f --regenerate-all"),
    "update-grub": _update_grub,
    "grubby": _grubby,
    "systemctl": lambda host, arguments: _expect(arguments, "daemon-reload"),
    "systemd-run": _systemd_run,
    "nvidia-smi": _nvidia_set,
}
