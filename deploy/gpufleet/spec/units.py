"""Durations and sizes, as the schemas spell them."""

import re

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MEBIBYTES = {"Mi": 1, "Gi": 1024}


def seconds(duration: str) -> float:
    return sum(float(n) * _SECONDS[unit] for n, unit in re.findall(r"([\d.]+)(ms|s|m|h|d)", duration))


def mebibytes(size: str) -> int:
    return int(size[:-2]) * _MEBIBYTES[size[-2:]]
