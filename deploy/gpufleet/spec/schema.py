"""Checks documents against the JSON Schemas and words what is wrong.

Messages never quote a value, which could be a secret pasted into the wrong field.
"""

import functools
import json
import re
from collections.abc import Iterator
from importlib import resources
from typing import Any

import jsonschema
import referencing
import referencing.jsonschema

from gpufleet.spec.located import Map
from gpufleet.spec.problems import FieldPath, Problem, nearest, suggest

KINDS = ("ModelProfile", "HostProfile", "Pool", "ModelDeployment", "LoadTest", "Sweep")

_TYPE_NAMES = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "object": "a map",
    "string": "text",
}
_LIMITS = {
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be more than {}",
    "exclusiveMaximum": "must be less than {}",
    "minItems": "needs at least {} item(s)",
    "maxItems": "takes at most {} item(s)",
    "minLength": "must not be empty",
    "maxLength": "takes at most {} characters",
    "minProperties": "needs at least {} field(s)",
    "uniqueItems": "holds an item twice",
    "const": "must be {}",
}


def schema_problems(kind: str, document: Map) -> Iterator[Problem]:
    for error in _validator(f"{kind.lower()}.json").iter_errors(document):
        yield from _explain(error, tuple(error.absolute_path), document)


def completeness_problems(kind: str, document: Map) -> Iterator[Problem]:
    """What a document lacks in order to be used, and not only extended."""
    if "complete" in _registry().contents(f"{kind.lower()}.json").get("$defs", {}):
        validator = _validator(f"{kind.lower()}.json#/$defs/complete")
        for error in validator.iter_errors(document.section("spec")):
            yield from _explain(error, ("spec", *error.absolute_path), document)


def _explain(error: Any, path: FieldPath, document: Map) -> Iterator[Problem]:
    if error.validator == "additionalProperties":
        known = error.schema.get("properties", {})
        for key in error.instance.keys() - known.keys():
            yield document.problem((*path, key), f"unknown field{suggest(key, known)}")
    elif error.validator == "required":
        for key in error.validator_value:
            if key not in error.instance:
                yield document.problem((*path, key), "is missing")
    elif "propertyNames" in error.absolute_schema_path:
        yield document.problem((*path, error.instance), _message(error))
    else:
        yield document.problem(path, _message(error))


def _message(error: Any) -> str:
    is_quoted = isinstance(error.instance, str) and re.fullmatch(r"[0-9]{1,18}", error.instance)
    if is_quoted and error.validator == "type" and {"integer", "number"} & set(_types(error)):
        return "must be a number; remove the quotes"
    expected = error.schema.get("x-expected")
    if error.validator == "enum":
        choices = [str(choice) for choice in error.validator_value if choice is not None]
        if not expected or nearest(str(error.instance), choices):
            return f"unknown value{suggest(str(error.instance), choices)}"
    if expected:
        return f"must be {expected}"
    if error.validator == "type":
        types = _types(error)
        wanted = " or ".join(_TYPE_NAMES[name] for name in types if name != "null")
        needs_quotes = "string" in types and isinstance(error.instance, int | float)
        return f"must be {wanted}" + ("; put it in quotes" if needs_quotes else "")
    return _LIMITS.get(error.validator, "is not allowed here").format(error.validator_value)


def _types(error: Any) -> list[str]:
    return [error.validator_value] if isinstance(error.validator_value, str) else list(error.validator_value)


def _strict_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Any]:
    # Python's $ also matches before a final newline; JSON Schema's does not.
    if isinstance(value, str) and not re.search(re.sub(r"\$$", r"\\Z", pattern), value):
        yield jsonschema.ValidationError("does not match")


@functools.cache
def _registry() -> referencing.Registry[Any]:
    schemas = {
        file.name: json.loads(file.read_bytes())
        for file in resources.files("gpufleet.schemas").iterdir()
        if file.name.endswith(".json")
    }
    # With $schema in place, following a reference would swap in the stock validator.
    return referencing.Registry().with_resources(
        (name, referencing.jsonschema.DRAFT202012.create_resource(schema))
        for name, schema in schemas.items()
        if schema.pop("$schema")
    )


@functools.cache
def _validator(reference: str) -> Any:
    stock = jsonschema.Draft202012Validator
    strict = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
        stock,
        validators={"pattern": _strict_pattern},
        type_checker=stock.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int),
    )
    return strict({"$ref": reference}, registry=_registry(), format_checker=stock.FORMAT_CHECKER)
