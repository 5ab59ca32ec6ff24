"""Which vLLM a launch runs."""

import re
from typing import NamedTuple

from gpufleet.model.launch import Launch

Number = tuple[int, int, int]

_VERSION = r"(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?(\S*)"
_UNRELEASED = re.compile(r"^[._-]?(?:rc|a\d|b\d)|dev|nightly")


class Version(NamedTuple):
    number: Number
    is_release: bool = True  # not a candidate or a development build

    def __str__(self) -> str:
        return ".".join(map(str, self.number))


def parse_version(text: str, prefix: str = "v?") -> Version | None:
    if found := re.match(prefix + _VERSION, text):
        number = int(found[1]), int(found[2]), int(found[3] or 0)
        return Version(number, not _UNRELEASED.search(found[4]))
    return None


def engine_version(launch: Launch) -> Version | None:
    """Only the makers' own image tags are trusted to be vLLM versions."""
    packages = launch.install.pip if launch.install else ()
    found = [
        parse_version(launch.version or ""),
        parse_version(launch.image or "", r"(?:.*/)?vllm/vllm-openai[\w-]*:v"),
        *(parse_version(package, r"vllm(?:[-_]cpu)?(?:\[.*])?\s*==\s*") for package in packages),
    ]
    return next(filter(None, found), None)
