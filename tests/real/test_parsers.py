"""What gpufleet generates, and what preflight says of it, against vLLM's real parsers."""

import json
import subprocess
from importlib import resources
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from gpufleet.cli.common import load
from gpufleet.engine.catalogue import Entry, catalogue_of, releases
from gpufleet.engine.command import serving_argv
from gpufleet.engine.resolve import resolve, why_not
from gpufleet.hardware.table import all_hardware
from gpufleet.preflight.versions import check_flags
from gpufleet.spec.flags import PARALLEL_SIZES
from gpufleet.targets.catalogues import survey
from tests.preflight import corpus
from tests.preflight.world import case_of
from tests.real.cpu_vllm import cpu_vllm
from tests.real.releases import release_env

MANIFESTS = Path(str(resources.files("gpufleet.manifests")))
SAMPLES = {"integer": 2, "number": 0.5, "size": "8k", "length": "auto", "json": {}}
# The loader or gpufleet itself sees to most of these. The rest have a form that only they know.
NOT_SAMPLED = {
    "host",
    "port",
    "model",
    "help",
    "config",
    "lora-modules",
    "mm-tensor-refs-config",
    *PARALLEL_SIZES,
}


def flag_by_flag(version):
    """Each flag that any release has had, with a value of its kind and with some of the wrong kind."""
    entries = {
        name: entry for each in (*releases(), version) for name, entry in catalogue_of(each).flags.items()
    }
    for name, entry in entries.items():
        if name in NOT_SAMPLED or name.startswith("no-") or "." in name:
            continue
        value = entry.choices[-1] if entry.choices else SAMPLES.get(entry.type, "word")
        values = (
            [True, False, "word"] if entry.takes == "nothing" else [value, [value] * 2, True, False, "word"]
        )
        yield from ({name: each} for each in [*values, *[{"no_such_key": 1}] * bool(entry.keys)])
    yield {"enable-metrics": True}


def shipped():
    for file in sorted(MANIFESTS.rglob("*.yaml")):
        if "kind: ModelProfile" in file.read_text():
            for profile in load([str(file)]).profiles.values():
                yield from (resolve(profile, each) for each in all_hardware() if not why_not(profile, each))


def argv_of(launch):
    argv = serving_argv(launch, listen="127.0.0.1", port=8000, drain_seconds=60, commit="0" * 40)
    return ["serve", *argv[len(launch.command) :]]


@pytest.fixture(scope="module", params=["0.32.0", "0.35.0"])
def parsed(request, tmp_path_factory):
    """The version, its flags, and by group what preflight and the parser each hold against every argv."""
    version, folder = request.param, tmp_path_factory.mktemp("parsers")
    groups = {
        "flags": [case_of(version=version, args=args)[1].launch for args in flag_by_flag(version)],
        "shipped": list(shipped()),
        "corpus": [launch for _, _, launch in corpus.launches(folder)] if corpus.DATA.is_dir() else [],
    }
    launches = {
        (group, json.dumps(argv_of(pinned))): pinned
        for group, members in groups.items()
        for pinned in (replace(each, version=version, env={}) for each in members)
    }
    (folder / "in.json").write_text(f"[{','.join(argv for _, argv in launches)}]")
    scripts = [Path(__file__).with_name("parse.py"), resources.files("gpufleet.engine") / "survey.py"]
    command = [cpu_vllm().venv / "bin/python", *scripts, "in.json", "out.json"]
    subprocess.run(command, cwd=folder, env=release_env(version), check=True, stdout=subprocess.DEVNULL)
    result = json.loads((folder / "out.json").read_text())
    verdicts = {group: [] for group in groups}
    for ((group, argv), launch), refusal in zip(launches.items(), result["refusals"], strict=True):
        errors = [each.reason for each in check_flags(launch, None) if each.severity == "error"]
        verdicts[group].append((argv, errors, refusal))
    return version, result["flags"], verdicts


def test_the_shipped_catalogue_is_that_of_the_release(parsed):
    version, flags, _ = parsed
    assert msgspec.convert(flags, dict[str, Entry]) == catalogue_of(version).flags


@pytest.mark.parametrize("group", ["flags", "shipped", "corpus"])
def test_the_parser_accepts_a_launch_exactly_when_preflight_does(parsed, group):
    verdicts = parsed[2][group]
    if group == "corpus" and not verdicts:
        pytest.skip(corpus.ABSENT)
    wrong = [
        f"{argv}: {errors or refusal}" for argv, errors, refusal in verdicts if bool(errors) != bool(refusal)
    ]
    print(
        f"{len(verdicts)} launches, {sum(not refusal for *_, refusal in verdicts)} accepted", *wrong, sep="\n"
    )
    assert not wrong
    assert any(not refusal for *_, refusal in verdicts)


@pytest.mark.slow
def test_a_users_own_build_can_be_catalogued():
    own = survey([str(cpu_vllm().venv / "bin/python")])
    assert own.version.startswith("0.32.0")
    assert own.flags.keys() == catalogue_of("0.32.0").flags.keys()
