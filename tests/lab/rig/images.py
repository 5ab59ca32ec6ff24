"""Container images, built without an engine from the hosts' root file system."""

import hashlib
import io
import json
import re
import tarfile
from dataclasses import dataclass
from pathlib import Path

from tests.lab.rig.box import CHECKOUT
from tests.lab.rig.cache import cached
from tests.lab.rig.rootfs import host_rootfs
from tests.lab.rig.system import run

ENGINE = CHECKOUT / "tests/standin/engine.py"
PROGRAMS = ("cat", "env", "ls", "lscpu", "python3", "sh", "sleep", "uname")
# Wheels count on these without carrying them.
WHEEL_LIBRARIES = (
    "libdl.so.2",
    "libgcc_s.so.1",
    "libgomp.so.1",
    "libnuma.so.1",
    "libpthread.so.0",
    "librt.so.1",
    "libstdc++.so.6",
    "libutil.so.1",
)
TREES = ("/usr/lib/python3.11", "/usr/lib/locale", "/etc/python3.11", "/etc/passwd", "/etc/group")
SKELETON = ("/usr", "/usr/bin", "/usr/lib", "/etc", "/root", "/tmp", "/bin", "/lib", "/lib64")


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@dataclass(frozen=True)
class Image:
    name: str
    config: bytes
    layers: tuple[bytes, ...]
    archive: Path  # for `podman load`, `docker load` and `ctr images import`

    def __repr__(self):
        return f"Image({self.name})"


def pause_image(folder):
    return _image(folder, "localhost/pause:1", ["sleep", "infinity"])


def standin_image(folder, tag):
    """The stand-in engine as `vllm`. Tags differ in $IMAGE_TAG, and so in their digests."""
    engine = _tar({"usr/local/bin/vllm": b"#!/usr/bin/python3\n" + ENGINE.read_bytes()})
    return _image(folder, f"localhost/standin:{tag}", ["vllm", "serve"], [f"IMAGE_TAG={tag}"], [engine])


def _image(folder, name, entrypoint, env=(), extra_layers=()):
    layers = ((python_layer() / "layer.tar").read_bytes(), *extra_layers)
    settings = {"Entrypoint": entrypoint, "Env": ["PATH=/usr/local/bin:/usr/bin", *env]}
    description = {
        "architecture": "amd64",
        "os": "linux",
        "created": "2024-01-01T00:00:00Z",
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": [digest_of(layer) for layer in layers]},
    }
    config = json.dumps(description).encode()
    members = {f"layer{number}.tar": layer for number, layer in enumerate(layers)}
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": list(members)}]
    archive = folder / f"{re.sub('[/:]', '-', name)}.tar"
    archive.write_bytes(
        _tar(members | {"config.json": config, "manifest.json": json.dumps(manifest).encode()})
    )
    return Image(name, config, layers, archive)


def _tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o755
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def python_layer():
    """A folder whose `layer.tar` holds a shell, Python, and the libraries that they and wheels need."""
    root = host_rootfs()
    recipe = (root.name, PROGRAMS, WHEEL_LIBRARIES, TREES, SKELETON)
    return cached("python-layer", recipe, lambda folder: _pack(root, folder / "layer.tar"))


def _pack(root, target):
    files = [f"/usr/bin/{name}" for name in PROGRAMS]
    files += [f"/usr/lib/x86_64-linux-gnu/{name}" for name in WHEEL_LIBRARIES]
    extensions = [f"/{path.relative_to(root)}" for path in root.glob("usr/lib/python3*/lib-dynload/*.so")]
    linked = re.findall(r"(/\S+) \(0x", run("chroot", root, "ldd", *files, *extensions).stdout)
    files = sorted({*files, *(re.sub("^/lib", "/usr/lib", path) for path in linked)})
    real_files = run("chroot", root, "realpath", *files).stdout.split()
    with tarfile.open(target, "w") as layer:
        for path in SKELETON:
            layer.add(f"{root}{path}", path, recursive=False)
        for path in TREES:
            layer.add(f"{root}{path}", path)
        for path, real in zip(files, real_files, strict=True):
            layer.add(f"{root}{real}", path)
