"""How the kernel reads its command line."""

from __future__ import annotations

import re

# Nothing that a shell or GRUB would expand: the arguments are written into scripts of both.
SAFE_ARGUMENT = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.,:=/+@-]*")
# Every occurrence of these counts. For all others the last one wins.
REPEATABLE = {
    "pci",
    "console",
    "hugepagesz",
    "hugepages",
    "memmap",
    "modprobe.blacklist",
    "rd.driver.blacklist",
}


def key_of(argument: str) -> str:
    return argument.partition("=")[0].replace("-", "_")


def last_with_key(arguments: list[str], key: str) -> str | None:
    return next((argument for argument in reversed(arguments) if key_of(argument) == key), None)


def overridden_by(arguments: list[str], argument: str) -> str | None:
    """The argument that gives the same key another value, and wins."""
    last = last_with_key(arguments, key_of(argument))
    if last is None or key_of(argument) in REPEATABLE or _spelling(last) == _spelling(argument):
        return None
    return last


def is_present(arguments: list[str], argument: str) -> bool:
    return _spelling(argument) in map(_spelling, arguments)


def in_effect(arguments: list[str], argument: str) -> bool:
    return is_present(arguments, argument) and not overridden_by(arguments, argument)


def _spelling(argument: str) -> tuple[str, str]:
    return key_of(argument), argument.partition("=")[2]
