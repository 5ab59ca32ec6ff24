"""Reads a list of endpoints that gpufleet did not deploy: on each line a URL, and perhaps options."""

import os
from collections.abc import Iterable
from pathlib import Path

from gpufleet.health.address import default_key, root_url
from gpufleet.model.errors import InputError
from gpufleet.model.status import Endpoint

MAX_ENDPOINTS = 10_000
_MAX_CHARACTERS = 4 * 2**20
_OPTIONS = ("model", "key-env")


def read_endpoints(urls: Iterable[str], file: Path | None) -> list[Endpoint]:
    found = [Endpoint(url=root_url(url, "URL"), model="", api_key=default_key()) for url in urls]
    for number, line in enumerate(_text(file).split("\n") if file else (), 1):
        if words := f" {line}".replace("\t", " ").partition(" #")[0].split():
            found.append(_endpoint(words, f"{file}:{number}"))
        if len(found) > MAX_ENDPOINTS:
            raise InputError(f"{file}: more than {MAX_ENDPOINTS} endpoints; share them among controllers")
    if file and not found:
        raise InputError(f"{file}: lists no endpoint; put one URL on each line")
    return list({endpoint.url: endpoint for endpoint in found}.values())


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{path}: larger than {_MAX_CHARACTERS // 2**20} MiB")
    return text


def _endpoint(words: list[str], where: str) -> Endpoint:
    if "://" not in words[0]:  # or a heading would pass for a host
        raise InputError(f"{where}: expected a URL that starts with http:// or https://, or # for a comment")
    options = {name.lower(): value for name, _, value in (word.partition("=") for word in words[1:])}
    if options.keys() - _OPTIONS or not all(options.values()):
        raise InputError(f"{where}: after the URL there can only be model=NAME and key-env=VARIABLE")
    key = os.environ.get(options["key-env"]) if "key-env" in options else default_key()
    if "key-env" in options and not key:
        # Not quoted, in case the key itself stands there.
        raise InputError(f"{where}: key-env names no variable of the controller's environment")
    return Endpoint(url=root_url(words[0], where), model=options.get("model", ""), api_key=key)
