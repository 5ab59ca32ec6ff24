"""Takes orders on standard input and answers on standard output, a line of JSON each.

    {"task": {...}}   is answered by {"ready": true}, or {"error": "..."}
    {"go": true}      by {"progress": [completed, failed]} now and then, and last {"report": {...}}
    {"stop": true}    ends the run early

The end of the input ends the worker, so it never outlives whoever started it.
"""

import contextlib
import gc
import json
import os
import queue
import resource
import sys
import threading
from array import array
from typing import Any

from .run import Run
from .task import Task


def main() -> None:
    _allow_many_sockets()
    # A run makes no reference cycles, and a collection would show as lag.
    gc.disable()
    orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    stop = threading.Event()
    threading.Thread(target=_listen, args=(orders, stop), daemon=True).start()
    while True:
        try:
            run = Run(Task.from_json(orders.get()["task"]))
        except OSError as error:
            _say(error=f"cannot connect to the server: {error}")
            continue
        _say(ready=True)
        orders.get()
        _say(report=run.run(stop, lambda *counts: _say(progress=counts)))
        del run
        gc.collect()


def _listen(orders: "queue.SimpleQueue[dict[str, Any]]", stop: threading.Event) -> None:
    try:
        for order in map(json.loads, sys.stdin.buffer):
            if "stop" in order:
                stop.set()
                continue
            if "task" in order:
                stop.clear()
            orders.put(order)
    finally:
        os._exit(0)


def _say(**message: Any) -> None:
    print(json.dumps(message, default=_plain, separators=(",", ":")), flush=True)


def _plain(value: Any) -> Any:
    if isinstance(value, array):
        return value.tolist()
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


def _allow_many_sockets() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if hard == resource.RLIM_INFINITY else hard, hard))


if __name__ == "__main__":
    main()
