"""The first bytes of a model's files on a Hugging Face hub, within a deadline."""

import re
import time
from urllib.parse import quote, urlsplit

import requests
import urllib3

from gpufleet.targets.models.files import UnreadableError

_SILENCE_SECONDS = 3
_CHUNK = 256 * 1024


class HubFiles:
    def __init__(self, endpoint: str, model: str, revision: str, token: str | None, seconds: float) -> None:
        self._base = f"{endpoint.rstrip('/')}/{quote(model)}/resolve"
        self._host = urlsplit(endpoint).hostname
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._session = requests.Session()  # it drops the token when sent on to another host
        self.revision = revision  # the commit, once the hub has told it, so that all files are of one
        self.is_down = False

    def close(self) -> None:
        self._session.close()

    def head(self, name: str, size: int) -> bytes | None:
        url = f"{self._base}/{quote(self.revision, safe='')}/{quote(name)}"
        ranged = {"Range": f"bytes=0-{size - 1}"} if name.endswith(".safetensors") else {}
        try:
            with self._session.get(
                url, headers=self._headers | ranged, timeout=self._patience(), stream=True
            ) as reply:
                commit = (reply.history or [reply])[0].headers.get("X-Repo-Commit", "")
                self.revision = commit if re.fullmatch("[0-9a-f]{40}", commit) else self.revision
                return self._body(reply, size) if self._has_file(reply, name) else None
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            self.is_down = isinstance(error, requests.ConnectionError | requests.Timeout)
            # Only the kind of error is told: its text can quote a header, and so the token.
            raise UnreadableError(f"{self._host} did not answer ({type(error).__name__})") from None

    def _patience(self) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise UnreadableError(f"{self._host} took more than {self._seconds:g} s; the next run carries on")
        return min(left, max(_SILENCE_SECONDS, self._seconds / 4))

    def _has_file(self, reply: requests.Response, name: str) -> bool:
        status = reply.status_code
        if status in (401, 403) or (status == 404 and name == "config.json"):
            raise UnreadableError(
                f"{self._host} answered {status} for {name}",
                "check the model's name; a gated or private one needs HF_TOKEN",
            )
        if status not in (200, 206, 404):
            raise UnreadableError(f"{self._host} answered {status} for {name}")
        return status != 404

    def _body(self, reply: requests.Response, size: int) -> bytes:
        """Stops at `size`, also where a mirror ignores the range and starts on the weights."""
        body = bytearray()
        while len(body) < size and (chunk := reply.raw.read1(_CHUNK, decode_content=True)):
            body += chunk
            self._patience()
        return bytes(body[:size])
