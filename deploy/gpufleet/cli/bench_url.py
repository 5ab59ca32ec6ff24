"""The server that the flags of `gpufleet bench` point to."""

import argparse
import os
import re
import time

from gpufleet.health.address import default_key, root_url
from gpufleet.load.server import Server, UnreachableError, bearer
from gpufleet.model.errors import InputError


def server_of(flags: argparse.Namespace) -> Server:
    host = flags.host or "127.0.0.1"
    address = f"[{host}]" if ":" in host and "[" not in host else host
    base = (flags.base_url or f"{address}:{flags.port or 8000}").rstrip("/")
    root_url(base, "the server's address")  # only to refuse a bad one: a gateway's own path must stay
    base = base if "://" in base else f"http://{base}"
    root, path = base.removesuffix("/v1"), flags.endpoint
    if path and not re.fullmatch(r"/[!-~]*", path):
        raise InputError("--endpoint must be a path such as /v1/completions")
    if path and base != root and not path.startswith("/v1/"):
        path = f"/v1{path}"
    given = {name.lower(): value for name, value in flags.header or []}
    return Server(
        url=root,
        name=root,
        model=flags.served_model_name or flags.model or "",
        path=path,
        headers={**bearer(os.environ.get("OPENAI_API_KEY") or default_key()), **given},
        insecure=flags.insecure,
    )


def wait_until_ready(server: Server, seconds: float) -> None:
    """vLLM opens its port only once it can serve."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if server.call("/v1/models")[0] < 500:
                return
        except UnreachableError:
            pass
        time.sleep(0.5)
