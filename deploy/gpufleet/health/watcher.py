"""Examines many engines over and over on one event loop, each by itself, so that none waits for another."""

import asyncio
import functools
import time
import zlib
from collections.abc import Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

import aiohttp

from gpufleet.host.judgement import MAX_REPLY_BYTES, SILENCE, Call, Health, Judge, Reply, no_connection
from gpufleet.host.probe import tls_context
from gpufleet.host.progress import Reading
from gpufleet.model.status import Endpoint

K = TypeVar("K", bound=Hashable)

_tls = functools.cache(tls_context)
_STARTS_PER_SECOND = 100
_CONNECT_SECONDS = 10


class Target(NamedTuple):
    endpoint: Endpoint  # with an empty model, any will do
    verify: bool = False


class Finding(NamedTuple):
    health: Health
    since: float  # the start of the first examination that gave this state, on the monotonic clock
    reading: Reading | None
    restarts: int


class Watcher(Generic[K]):
    def __init__(self, interval: float, timeout: float) -> None:
        self.findings: dict[K, Finding] = {}
        self._interval, self._timeout = interval, timeout
        self._tasks: dict[K, tuple[Target, asyncio.Task[None]]] = {}
        self._session = aiohttp.ClientSession(
            # vLLM closes an idle connection after 5 s, so a kept one would only be found dead.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],  # compressing would take the engine's time
            read_bufsize=2**18,
        )

    def watch(self, targets: Mapping[K, Target]) -> None:
        """From now on, these and no others."""
        for key in [key for key, (target, _) in self._tasks.items() if targets.get(key) != target]:
            self._tasks.pop(key)[1].cancel()
            self.findings.pop(key, None)
        new = targets.keys() - self._tasks.keys()
        spread = min(self._interval, len(new) / _STARTS_PER_SECOND)
        for key in new:
            delay = spread * zlib.crc32(repr(key).encode()) / 2**32
            self._tasks[key] = targets[key], asyncio.create_task(self._follow(key, targets[key], delay))

    async def close(self) -> None:
        tasks = [task for _, task in self._tasks.values()]
        self.watch({})
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()

    async def _follow(self, key: K, target: Target, delay: float) -> None:
        judge = Judge(target.endpoint.model or None, target.endpoint.api_key)
        while True:
            await asyncio.sleep(delay)
            began = time.monotonic()
            try:
                health = await self._examine(judge, target)
            except Exception as error:  # or its last finding would stand for ever
                health = Health("unknown", f"the examination failed: {type(error).__name__}")
            last = self.findings.get(key)
            since = last.since if last and last.health.state == health.state else began
            self.findings[key] = Finding(health, since, judge.reading, judge.restarts)
            delay = began + self._interval - time.monotonic()

    async def _examine(self, judge: Judge, target: Target) -> Health:
        steps, reply = judge.examine(self._timeout), None
        try:
            while True:
                step = steps.send(reply)
                if isinstance(step, Call):
                    reply = await self._call(target, step, judge.headers)
                else:
                    await asyncio.sleep(step)
        except StopIteration as end:
            health: Health = end.value
            return health

    async def _call(self, target: Target, call: Call, headers: dict[str, str]) -> Reply:
        connect = min(_CONNECT_SECONDS, 0.9 * call.seconds)
        try:
            async with (
                asyncio.timeout(call.seconds),
                self._session.request(
                    "POST" if call.body else "GET",
                    target.endpoint.url + call.path,
                    data=call.body,
                    headers=headers,
                    ssl=_tls(target.verify) if target.endpoint.url.startswith("https") else True,
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(connect=connect),
                ) as response,
            ):
                body = bytearray()
                while len(body) < MAX_REPLY_BYTES and (chunk := await response.content.readany()):
                    body += chunk
                return Reply(response.status, bytes(body))
        except aiohttp.ConnectionTimeoutError:
            return no_connection(OSError("timed out"))
        except TimeoutError:
            return Reply(SILENCE)
        except aiohttp.ClientConnectorError as error:
            return no_connection(error.__cause__ or error)
        except (aiohttp.ClientError, OSError) as error:
            return no_connection(error)
