"""Merges each document onto the one that it extends."""

from gpufleet.spec.located import List, Map
from gpufleet.spec.problems import Problem, suggest

MAX_CHAIN = 32

# A flag's value and a secret's reference are each one thing, although they can be maps.
_REPLACED_WHOLE = {("args",), ("secrets",)}


def merge_extends(kind: str, documents: dict[str, Map], problems: list[Problem]) -> dict[str, Map]:
    """Each document with its bases merged in. One whose chain is broken is left out, with a problem."""
    merged = {}
    for name, document in documents.items():
        if chain := _chain(kind, name, documents, problems):
            spec = Map(document.section("spec").position)
            for link in reversed(chain):
                spec = _merge(spec, documents[link].section("spec"), ())
            spec.pop("extends", None)
            merged[name] = _with_spec(document, spec)
    return merged


def base_of(document: Map) -> str | None:
    base = document.section("spec").get("extends")
    return base if isinstance(base, str) else None


def _chain(kind: str, name: str, documents: dict[str, Map], problems: list[Problem]) -> list[str] | None:
    chain = [name]
    while "extends" in (document := documents[chain[-1]]).section("spec"):
        base = base_of(document)
        if base is None:
            message = f"must be the name of one {kind}"
        elif base not in documents:
            message = f'no {kind} is named "{base}"{suggest(base, documents.keys() - set(chain))}'
        elif base in chain:
            message = f"goes round in a circle: {' -> '.join([*chain[chain.index(base) :], base])}"
        elif len(chain) >= MAX_CHAIN:
            message = f"makes a chain of more than {MAX_CHAIN} documents"
        else:
            chain.append(base)
            continue
        problems.append(document.problem(("spec", "extends"), message))
        return None
    return chain


def _merge(base: Map, child: Map, path: tuple[str, ...]) -> Map:
    merged = Map(child.position)
    for key, value in base.items():
        merged.put(key, value, base.positions[key])
    for key, value in child.items():
        inherited = base.get(key)
        if value is None and (key in base or path in (("args",), ("env",), ("secrets",))):
            merged.pop(key, None)
        elif isinstance(value, Map) and path not in _REPLACED_WHOLE:
            merged.put(key, _merge(base.section(key), value, (*path, key)), child.positions[key])
        elif (*path, key) == ("overrides",) and isinstance(value, List) and isinstance(inherited, List):
            merged.put(key, _joined(inherited, value), child.positions[key])
        else:
            merged.put(key, value, child.positions[key])
    return merged


def _joined(*lists: List) -> List:
    joined = List()
    for items in lists:
        for item, position in zip(items, items.positions, strict=True):
            joined.add(item, position)
    return joined


def _with_spec(document: Map, spec: Map) -> Map:
    copy = Map(document.position)
    for key, value in document.items():
        copy.put(key, spec if key == "spec" and isinstance(value, Map) else value, document.positions[key])
    return copy
