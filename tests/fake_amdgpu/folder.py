"""Shows a FakeHost as plain files in a folder, which needs neither root nor FUSE."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

from tests.fake_amdgpu import programs, tree
from tests.fake_amdgpu.model import BOOT_ARGS

SAVED = "fake-host.pickle"
PROGRAM = f"""\
#!{sys.executable} -I
import sys
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from tests.fake_amdgpu.folder import run_saved
sys.exit(run_saved(sys.argv))
"""


def install_disk(host, root, program):
    """What outlives a reboot: /boot, /opt, and a copy of `program` under each program's name."""
    host.root = root
    for folder in ("boot", "usr/bin", "opt/rocm/.info"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / "boot/entry").write_text(BOOT_ARGS)
    (root / "boot/initramfs").write_text("")
    if any(gpu.is_amd for gpu in host.gpus):
        (root / "opt/rocm/.info/version").write_text("7.2.0\n")
    for name in programs.installed(host):
        (root / "usr/bin" / name).write_text(program)
        (root / "usr/bin" / name).chmod(0o755)


class Folder:
    """Keeps the files in step with the host."""

    def __init__(self, host, shown=None):
        self.host, self.shown = host, shown or {}
        host.changed = self.refresh

    def refresh(self):
        root, before = self.host.root, self.shown
        self.shown = tree.render(self.host)
        for path in before.keys() - self.shown.keys():
            (root / path).unlink()
            if not any((root / path).parent.iterdir()):
                os.removedirs((root / path).parent)
        for path, entry in self.shown.items():
            if path not in before or _looks(before[path]) != _looks(entry):
                _put(root / path, entry)
        (root / SAVED).write_bytes(pickle.dumps(self.host))


def _looks(entry):
    return entry if isinstance(entry, tree.Link) else (entry.text, entry.mode)


def _put(path, entry):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    if isinstance(entry, tree.Link):
        path.symlink_to(entry.target)
    else:
        path.write_text(entry.text or "")
        path.chmod(entry.mode)


def dump(host, root):
    """Writes the host into `root`, for `--root`. Its programs work; its kernel files are only files."""
    install_disk(host, Path(root).absolute(), PROGRAM)
    Folder(host).refresh()
    return host.root


def run_saved(argv):
    host = pickle.loads((Path(os.environ["GPUFLEET_ROOT"]) / SAVED).read_bytes())
    Folder(host, tree.render(host))
    status, output, error = programs.run(host, Path(argv[0]).name, argv[1:])
    print(output, end="")
    print(error, end="", file=sys.stderr)
    return status


def attach(host, root, monkeypatch):
    """Like `dump`, and gpufleet's writes in this process reach the driver. Can be called for many hosts."""
    from gpufleet.host import machine

    root = dump(host, Path(root).resolve())
    other_write, other_run = machine.write, machine.run

    def write(path, text):
        if not path.is_relative_to(root):
            return other_write(path, text)
        name = str(path.resolve(strict=True).relative_to(root))
        return tree.write(host, name, tree.render(host)[name], text)

    def run(under, name, *arguments, **options):
        if under != root or not machine.find_program(root, name):
            return other_run(under, name, *arguments, **options)
        done = subprocess.CompletedProcess(name, *programs.run(host, name, list(arguments)))
        if done.returncode:
            raise machine.ProgramError(" ".join([name, *arguments]), done)
        return done.stdout

    monkeypatch.setattr(machine, "write", write)
    monkeypatch.setattr(machine, "run", run)
    monkeypatch.setattr(machine, "pause", lambda seconds: None)
    return root
