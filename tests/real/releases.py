"""The Python source of vLLM's own releases, to run their parsers over the cached CPU environment.

Building a parser needs no compiled kernel, so one PyTorch serves every release.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.real.cpu_vllm import CACHE

RELEASES = CACHE / "releases"
# What the releases before each of these import, and the CPU environment lacks or has too new.
COMPANIONS = {
    (0, 10): "transformers==4.52.4 tokenizers==0.21.1 mistral-common==1.6.2 compressed-tensors==0.10.2",
    (0, 20): "transformers==4.57.1 tokenizers==0.22.1 huggingface-hub==0.36.0 mistral-common==1.10.0 "
    "compressed-tensors==0.13.0 openai==2.24.0 anthropic==0.84.0 httpx==0.28.1",
    (0, 32): "gguf==0.17.1 scipy==1.16.3 diskcache==5.6.3 importlib-metadata==8.7.0 zipp==3.23.0 six==1.17.0 "
    "openai-harmony==0.0.8 distro==1.9.0",
    (1, 0): "orjson==3.11.3",
}


def release_source(version):
    folder = RELEASES / version
    if not folder.exists():
        RELEASES.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=RELEASES) as scratch:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-cache-dir"]
            subprocess.run([*pip, "--only-binary=:all:", "--dest", scratch, f"vllm=={version}"], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wanted = [name for name in wheel.namelist() if name.endswith((".py", "/METADATA"))]
                wheel.extractall(f"{scratch}/source", wanted)
            Path(scratch, "source").rename(folder)
    return folder


def release_env(version):
    """The environment in which the CPU environment's Python imports this release."""
    number = tuple(map(int, version.split(".")))
    companions = [_installed(packages) for before, packages in COMPANIONS.items() if number < before]
    path = os.pathsep.join(map(str, [release_source(version), *companions]))
    return os.environ | {"PYTHONPATH": path, "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}


def _installed(packages):
    folder = RELEASES / f"with-{hashlib.sha256(packages.encode()).hexdigest()[:10]}"
    if not folder.exists():
        RELEASES.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=RELEASES) as scratch:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", f"{scratch}/packages", *packages.split()], check=True)
            Path(scratch, "packages").rename(folder)
    return folder
