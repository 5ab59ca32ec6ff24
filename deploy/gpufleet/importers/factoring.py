"""Writes the servers of several kinds of hardware as one short profile with overrides."""

from collections.abc import Iterable, Mapping
from typing import Any

from gpufleet.engine.command import as_text
from gpufleet.hardware.table import all_hardware, by_name
from gpufleet.importers.draft import Draft, Spec, one_or_more, present
from gpufleet.importers.server import Server
from gpufleet.spec.writer import Inline

Settings = dict[tuple[str, str], Any]  # by section and name


def by_gpu(servers: Mapping[str, Server], requires: Spec | None) -> Spec:
    """What all share, then what each vendor's GPUs share, then the rest. Nothing needs taking back."""
    settings = {gpu: settings_of(server) for gpu, server in servers.items()}
    base = _shared(list(settings.values()))
    vendors: dict[str, list[str]] = {}
    for gpu in servers:
        vendors.setdefault(by_name(gpu).vendor, []).append(gpu)
    images, overrides, rest = {}, [], {}
    for vendor, gpus in vendors.items():
        images[vendor] = _commonest([servers[gpu].image for gpu in gpus])
        shared = _shared([settings[gpu] for gpu in gpus])
        if changed := changes(base, shared):
            overrides.append({"when": Inline(vendor=vendor), **sections(changed)})
        for gpu in gpus:
            image = {("engine", "image"): servers[gpu].image} if servers[gpu].image != images[vendor] else {}
            rest[gpu] = image | changes(shared, settings[gpu])
    return {
        "model": next(iter(servers.values())).model,
        "engine": {"image": images},
        "requires": requires,
        **sections(base),
        "overrides": overrides + _grouped("gpu", rest),
    }


def by_arch(base: Server, others: Mapping[str, Server], requires: Spec | None) -> Spec:
    rest = {arch: changes(settings_of(base), settings_of(server)) for arch, server in others.items()}
    spec = {"model": base.model, "engine": None, "requires": requires} | base.profile()
    return spec | {"overrides": _grouped("arch", rest)}


def requiring(gpu: str, vendor: str, draft: Draft) -> Spec:
    """`requires` for a source that was written for one GPU type."""
    for known in all_hardware():
        if gpu in (known.name, *known.aliases):
            return Inline(gpu=known.name)
    draft.note(f"gpufleet does not know the GPU {gpu}, so its profiles only require an {vendor} GPU")
    return Inline(vendor=vendor)


def settings_of(server: Server) -> Settings:
    named = {"args": server.args, "env": server.env}
    return {(section, name): value for section, values in named.items() for name, value in values.items()}


def changes(before: Settings, after: Settings) -> Settings:
    """None removes. Values are compared as text, because to Python True is 1."""
    changed = {key: value for key, value in after.items() if as_text(before.get(key)) != as_text(value)}
    return changed | {key: None for key in before if key not in after}


def sections(settings: Settings) -> Spec:
    nested: Spec = {"engine": {}, "args": {}, "env": {}}
    for (section, name), value in settings.items():
        nested[section][name] = value
    return present(nested)


def _shared(group: list[Settings]) -> Settings:
    keys = [key for key in group[0] if all(key in each for each in group)]
    return {key: _commonest([each[key] for each in group]) for key in keys}


def _commonest(values: list[Any]) -> Any:
    return max(values, key=values.count)


def _grouped(condition: str, rest: Mapping[str, Settings]) -> list[Spec]:
    """One override for each set of hardware that shares some changes."""
    sharing: dict[tuple[tuple[str, str], str], list[str]] = {}
    for name, changed in rest.items():
        for key, value in changed.items():
            sharing.setdefault((key, as_text([value])), []).append(name)
    blocks: dict[Iterable[str], Settings] = {}
    for (key, _), names in sharing.items():
        blocks.setdefault(tuple(names), {})[key] = rest[names[0]][key]
    return [
        {"when": Inline({condition: one_or_more(list(names))}), **sections(changed)}
        for names, changed in blocks.items()
    ]
