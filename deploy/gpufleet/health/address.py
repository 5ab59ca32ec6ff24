"""An engine's URL as a user writes it."""

import os
import re
from urllib.parse import urlsplit

from gpufleet.model.errors import InputError
from gpufleet.model.launch import API_KEY_VARIABLE


def root_url(text: str, where: str) -> str:
    """The server's root. The scheme may be left out, and /v1 left on."""
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        plain = re.fullmatch(r"[!-~]+", text) and not re.search("[@?#,;\"']", text) and parts.port != 0
        if plain and parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna"):
            path = re.sub(r"/(v1(/.*)?|health|metrics)$", "", parts.path.rstrip("/"))
            return f"{parts.scheme}://{parts.netloc.lower()}{path}"
    except ValueError:
        pass
    # The URL is not quoted, since it may hold a password.
    raise InputError(f"{where}: expected a URL such as http://HOST:8000, with no password or query")


def default_key() -> str | None:
    return os.environ.get(API_KEY_VARIABLE) or os.environ.get("OPENAI_API_KEY")
