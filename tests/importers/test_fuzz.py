"""Any input gives either documents that load, or an InputError. FUZZ_ROUNDS asks for a longer run."""

import copy
import json
import os
import random

import pytest
import yaml

from gpufleet.importers.draft import Choices
from gpufleet.importers.formats import import_text
from gpufleet.model.errors import InputError
from gpufleet.plan.checks import checked_fleet
from tests.importers import samples

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "40"))
PIECES = [
    *"\"'`$\\(){}[]<>;&|#:-=,*! \t\n\0\x1b\x85\u2028\ue000é",
    "${",
    "$((",
    "<<E",
    "```",
    "--",
    "&a ",
    "*a",
    "9" * 30,
]
VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    10**30,
    "",
    " ",
    "-",
    "--port",
    "a b",
    "\N{OWL}",
    [],
    [[]],
    [None],
    {},
    {"a": {}},
]


def mangled_text(text, chance):
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(text) + 1)
        end = start + chance.choice([0, 0, 1, 5, 40])
        middle = chance.choice(["", chance.choice(PIECES), chance.choice(PIECES), text[start:end] * 2])
        text = text[:start] + middle + (text[end:] if chance.random() > 0.05 else "")
    return text


def mangled_data(data, chance):
    data, places = copy.deepcopy(data), []

    def visit(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            places.append((node, key))
            visit(node[key])

    visit(data)
    node, key = chance.choice(places)
    value = node.pop(key)
    if isinstance(node, dict) and chance.random() < 0.2:
        node[str(chance.choice(VALUES))] = value
    elif chance.random() < 0.8:
        node.insert(key, chance.choice(VALUES)) if isinstance(node, list) else node.update(
            {key: chance.choice(VALUES)}
        )
    return json.dumps(data, ensure_ascii=False)


@pytest.mark.parametrize("name", samples.ALL)
def test_mangled_input_gives_valid_documents_or_one_clear_line(name, tmp_path):
    text, outcomes = samples.ALL[name], set()
    data = (
        None
        if name in ("page", "script")
        else yaml.safe_load(text.replace("\t", " ").replace("\\ud83e\\udd89", ""))
    )
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        mangled = mangled_data(data, chance) if data and seed % 2 else mangled_text(text, chance)
        try:
            (tmp_path / "out.yaml").write_text(import_text(mangled, "source", Choices()).text())
        except InputError as error:
            outcomes.add(str(error).startswith("source") and str(error).isprintable() and "refused")
            continue
        outcomes.add(checked_fleet([str(tmp_path / "out.yaml")]) and "imported")
    assert outcomes == {"refused", "imported"}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))
NUMBERS = " ".join(map(str, range(1, 200)))
OVERSIZED = {
    "larger than 4 MiB": "#" * (4 * 2**20 + 1),
    "aliases expanded": samples.RECIPE + BOMB,
    "nested more than 32": "model: " + "[" * 40 + "]" * 40,
    "not valid JSON": '{"a":' * 100_000,
    "more than 10000 runs": f"- {{model: a/m, tp: {NUMBERS}, inp: {NUMBERS}, out: {NUMBERS}}}",
    "more than 50000 lines": "word\n" * 50_001,
    "over 32 KiB": "vllm serve a/m " + "--x 1 " * 10_000,
    "more than 1000 flags": "vllm serve a/m " + "--x " * 1001,
    "more than 64 servers": f"for n in {NUMBERS}; do vllm serve a/m --x $n; done",
    "expand to too much": "A=xx\n" + "A=$A$A\n" * 60 + "vllm serve a/m",
    "too long to follow": f"for a in {NUMBERS}; do for b in {NUMBERS}; do X=1; done; done; vllm serve a/m",
    "nested too deeply": "vllm serve a/m --x " + "${A:-" * 2000 + "}" * 2000,
    "not UTF-8": samples.CONFIG.encode("utf-16-le").decode(),
}


@pytest.mark.parametrize("message", OVERSIZED)
def test_input_past_a_limit_is_refused_by_name(gpufleet, tmp_path, message):
    (tmp_path / "in").write_text(OVERSIZED[message])
    status, documents, said = gpufleet("import", "in")
    assert (status, documents, message in said) == (2, "", True), said
