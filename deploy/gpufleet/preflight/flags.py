"""Checks a launch's flags and variables against one catalogue."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpufleet.engine.catalogue import Catalogue, Entry
from gpufleet.engine.command import as_text, flag_words
from gpufleet.model.finding import Finding, Severity
from gpufleet.model.launch import Launch
from gpufleet.preflight.names import lacking, spelled
from gpufleet.preflight.values import EXPECTED, from_json, has_type, json_flag, shown
from gpufleet.spec.problems import suggest

_NO_VALUE = ("", "None")  # most flags take these for "not set"


def check_against(catalogue: Catalogue, launch: Launch) -> Iterator[Finding]:
    for name, value in launch.args.items():
        yield from _check_flag(catalogue, name, value, launch.args)
    # vLLM itself only warns of a strange variable, unless it is told to be strict.
    severity: Severity = "error" if launch.args.get("fail-on-environ-validation") is True else "warning"
    for name, text in launch.env.items():
        if entry := catalogue.variables.get(name):
            if text and (problem := _value_problem(entry, text, is_variable=True)):
                yield _bad_value(name, catalogue, problem, ("env", name), "variable-value")
        elif name.startswith("VLLM_"):
            yield lacking("variables", name, catalogue, catalogue.variables, severity, ("env", name))


def _check_flag(catalogue: Catalogue, name: str, value: Any, args: Mapping[str, Any]) -> Iterator[Finding]:
    flag, field = name.partition(".")[0], ("args", name)
    entry = catalogue.flags.get(flag)
    if value is False and flag == name and (f"no-{flag}" in catalogue.flags or _is_switch(entry)):
        return
    if value is False and flag == name and (short := _abbreviation(catalogue, f"no-{flag}", field)):
        yield short
        return
    if entry is None:
        yield _absent(catalogue, flag, field)
        return
    if entry.deprecated:
        reason = f"--{flag} is deprecated in vLLM {catalogue.version}"
        fix = "drop it before the next upgrade"
        yield Finding(id="flag-deprecated", severity="warning", reason=reason, fix=fix, field=field)
    if flag == "compilation-config" and isinstance(value, str) and catalogue.version.startswith("0.8."):
        return  # there it is a Python literal, not JSON
    if flag != name:
        if entry.takes == "nothing" or entry.type not in (None, "json") or entry.choices:
            yield _bad_value(flag, catalogue, ("has no keys", f"write `{flag}: VALUE`"), field)
        yield from _check_keys(catalogue, flag, json_flag({name: value}, flag), field)
    elif problem := _words_problem(entry, name, value):
        yield _bad_value(flag, catalogue, problem, field)
    else:
        yield from _check_keys(catalogue, flag, json_flag({name: value}, flag), field)
        yield from _check_name(catalogue, entry, flag, value, args)


def _is_switch(entry: Entry | None) -> bool:
    return entry is not None and entry.takes == "nothing"


def _absent(catalogue: Catalogue, flag: str, field: tuple[str, ...]) -> Finding:
    flags = [each for each in catalogue.flags if "." not in each and not each.startswith("no-")]
    return _abbreviation(catalogue, flag, field) or lacking("flags", flag, catalogue, flags, "error", field)


def _abbreviation(catalogue: Catalogue, flag: str, field: tuple[str, ...]) -> Finding | None:
    completions = [each for each in catalogue.flags if each.startswith(flag) and "." not in each]
    if len(completions) != 1:
        return None
    # The parser takes it, but gpufleet would not count GPUs by `tensor-parallel`.
    reason = f"vLLM {catalogue.version} takes --{flag} only as short for --{completions[0]}"
    fix = f"write {completions[0]}, if that is what you mean"
    return Finding(id="flag-abbreviated", severity="warning", reason=reason, fix=fix, field=field)


def _words_problem(entry: Entry, name: str, value: Any) -> tuple[str, str] | None:
    """What is wrong and how to mend it."""
    if entry.takes == "nothing":
        return None if value is True else (f"takes no value, and got {shown(value)}", "write true or false")
    if value is False:
        return "has no --no- form", "remove it, or give it a value"
    if value is True:
        return None if entry.takes == "optional" else ("needs a value", "give it one in place of true")
    words = list(flag_words(name, value))
    is_spread = isinstance(value, list) and words[1:] == list(map(as_text, value))
    if is_spread and len(value) > 1 and entry.takes != "several":
        return f"takes one value, and got {len(value)}", "keep one, or write JSON in quotes"
    texts = words[1:] if is_spread else [] if isinstance(value, list) else [as_text(value)]
    problems = (_value_problem(entry, text) for text in texts if text not in _NO_VALUE)
    return next(filter(None, problems), None)


def _value_problem(entry: Entry, text: str, is_variable: bool = False) -> tuple[str, str] | None:
    if entry.choices:
        # Some flags fold case themselves, and some variables take a list.
        parts = text.split(",") if is_variable else [text]
        if not set(map(_folded, entry.choices)).issuperset(map(_folded, parts)):
            return f"cannot be {shown(text)}", suggest(text, entry.choices)[2:] or "see `vllm serve --help`"
    elif entry.type and not has_type(text.strip(), entry.type):
        switch = "write 1 or 0" if is_variable and text.lower() in ("true", "false") else ""
        return f"cannot be {shown(text)}", switch or f"write {EXPECTED[entry.type]}"
    return None


def _folded(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def _bad_value(
    name: str, catalogue: Catalogue, problem: tuple[str, str], field: tuple[str, ...], id: str = "flag-value"
) -> Finding:
    reason = f"in vLLM {catalogue.version}, {spelled(name)} {problem[0]}"
    return Finding(id=id, severity="error", reason=reason, fix=problem[1], field=field)


def _check_name(
    catalogue: Catalogue, entry: Entry, flag: str, value: Any, args: Mapping[str, Any]
) -> Iterator[Finding]:
    """Parsers, backends and the like. A plugin can add to them, so nothing here is certain."""
    has_plugin = flag.endswith("-parser") and any(name.endswith("-parser-plugin") for name in args)
    if not entry.names or has_plugin or not isinstance(value, str) or from_json(value) is not None:
        return
    if value.lower() not in {"auto", "none", "", *map(str.lower, entry.names)} and "." not in value:
        yield Finding(
            id="flag-value",
            severity="warning",
            reason=f"vLLM {catalogue.version} has no built-in --{flag} named {shown(value)}",
            fix=suggest(value, entry.names)[2:] or "choose another, or install the plugin that provides it",
            field=("args", flag),
        )


def _check_keys(
    catalogue: Catalogue, path: str, values: Mapping[str, Any], field: tuple[str, ...]
) -> Iterator[Finding]:
    if not (keys := catalogue.flags[path].keys):
        return
    for key, value in values.items():
        name = f"{path}.{key}"
        if name not in catalogue.flags:
            siblings = [each for each in catalogue.flags if each.rpartition(".")[0] == path]
            severity: Severity = "error" if keys == "closed" else "warning"
            yield lacking("flags", name, catalogue, siblings, severity, (*field, *name.split(".")[1:]))
        elif isinstance(value, dict):
            yield from _check_keys(catalogue, name, value, field)
