"""Finds the commit that a hub model stands for now."""

from __future__ import annotations

import http.client
import json
import re
import urllib.parse
import urllib.request
from pathlib import Path

_HUB = "https://huggingface.co"
_TIMEOUT_SECONDS = 10
_COMMIT = re.compile(r"[0-9a-f]{40}")


def model_commit(model: str, endpoint: str | None = None, token: str | None = None) -> str | None:
    """None where the hub does not say. The engine will then report any real trouble in its own words."""
    url = f"{(endpoint or _HUB).rstrip('/')}/api/models/{urllib.parse.quote(model)}/revision/main"
    request = urllib.request.Request(url)
    if token:
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
            return _as_commit(json.load(reply)["sha"])
    except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError):
        return None


def cached_commit(model: str, hf_home: Path) -> str | None:
    reference = hf_home / "hub" / f"models--{model.replace('/', '--')}" / "refs" / "main"
    return _as_commit(reference.read_text().strip()) if reference.is_file() else None


def _as_commit(text: str) -> str | None:
    return text if _COMMIT.fullmatch(text) else None
