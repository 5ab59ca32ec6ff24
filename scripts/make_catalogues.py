"""Rewrites gpufleet's catalogue of vLLM releases from the makers' wheels: python -m scripts.make_catalogues

To cover another release, add it to VERSIONS. Each costs a download of up to 500 MB and 15 s, once.
"""

import hashlib
import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.real.cpu_vllm import cpu_vllm
from tests.real.releases import RELEASES, release_env

ENGINE = Path(__file__).parents[1] / "deploy/gpufleet/engine"
# One of each minor version, and two where a patch release changed much.
VERSIONS = """
    0.8.0 0.8.5 0.9.2 0.10.0 0.10.2 0.11.0 0.11.2 0.12.0 0.13.0 0.14.1 0.15.1 0.16.0 0.17.1 0.18.0 0.19.1
    0.20.2 0.21.0 0.22.1 0.23.0 0.24.0 0.25.1 0.26.0 0.27.1 0.28.0 0.29.0 0.30.0 0.31.0 0.32.0 0.33.0
    0.34.0 0.35.0
"""
# This one asks a function that the environment's newer PyTorch has dropped.
PRELUDES = {"0.17.1": "import torch; torch._C._cpu._is_avx512_supported = lambda: False"}


def survey(version, python, env):
    script = (ENGINE / "survey.py").read_bytes()
    kept = RELEASES / f"{version}-{hashlib.sha256(script).hexdigest()[:10]}.json"
    if not kept.exists():
        command = [python, "-c", f"{PRELUDES.get(version, '')}\nexec(open(0).read())"]
        done = subprocess.run(command, input=script, env=env, cwd=RELEASES, capture_output=True)
        if done.returncode:
            print(f"{version} failed:\n{done.stderr.decode()[-1500:]}", file=sys.stderr)
            return None
        kept.write_bytes(done.stdout)
        print(f"{version} surveyed", file=sys.stderr)
    return json.loads(kept.read_bytes())


def spans(name, section, catalogues):
    """[first release, last release, entry] for each stretch of releases in which an entry stays the same."""
    for entry, group in itertools.groupby(catalogues, lambda version: catalogues[version][section].get(name)):
        versions = list(group)
        if entry is not None:
            yield [versions[0], versions[-1], entry]


def merged(catalogues):
    """A line for each name, so that a new release reads well as a diff."""
    parts = ['"format":1', f'"releases":{json.dumps(list(catalogues))}']
    for section in ("flags", "variables"):
        names = sorted({name for catalogue in catalogues.values() for name in catalogue[section]})
        lines = (
            f'"{name}":{json.dumps(list(spans(name, section, catalogues)), separators=(",", ":"))}'
            for name in names
        )
        parts.append(f'"{section}":{{\n' + ",\n".join(lines) + "\n}")
    return "{\n" + ",\n".join(parts) + "\n}\n"


def main():
    python, versions = cpu_vllm().venv / "bin/python", VERSIONS.split()
    envs = [release_env(version) for version in versions]
    with ThreadPoolExecutor(2) as pool:
        catalogues = list(pool.map(survey, versions, itertools.repeat(python), envs))
    if None in catalogues:
        sys.exit("Nothing was written. A missing module belongs in COMPANIONS, in tests/real/releases.py.")
    (ENGINE / "releases.json").write_text(merged(dict(zip(versions, catalogues, strict=True))))


if __name__ == "__main__":
    main()
