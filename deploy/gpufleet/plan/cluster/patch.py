"""Merges a user's patch into a pod, in the manner of `kubectl patch`."""

from typing import Any

# Lists whose items have an identity. Any other list is replaced whole.
MERGE_KEYS = {
    "containers": "name",
    "env": "name",
    "imagePullSecrets": "name",
    "initContainers": "name",
    "ports": "containerPort",
    "volumeMounts": "mountPath",
    "volumes": "name",
}


def patched(base: Any, patch: Any, field: str = "") -> Any:
    if isinstance(patch, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for name, value in patch.items():
            if value is None:
                merged.pop(name, None)
            else:
                merged[name] = patched(merged.get(name), value, name)
        return merged
    if (changes := by_identity(field, patch)) and (items := by_identity(field, base)):
        return list(patched(items, changes).values())
    return patch


def by_identity(field: str, items: Any) -> dict[str, Any] | None:
    key = MERGE_KEYS.get(field)
    if key and isinstance(items, list) and all(isinstance(item, dict) and key in item for item in items):
        return {str(item[key]): item for item in items}
    return None
