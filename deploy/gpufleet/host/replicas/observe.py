"""What each replica on this host is doing."""

from __future__ import annotations

import hashlib
import hmac
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..files import Json
from ..machine import boot_id
from ..probe import probe
from ..site import Site
from .launcher import read_run
from .lifecycle import definition_is_intact
from .spec import ReplicaSpec, local_url, read_secrets, read_spec
from .supervisors import supervisor_of

PROBE_SECONDS = 30
STOPPED = "it is stopped"


def observe_replicas(site: Site, examine: list[str], nonce: str = "") -> list[Json]:
    """Every pool's replicas, with the state of those in this pool's named deployments."""
    specs = [spec for folder in site.replica_folders() if (spec := read_spec(folder))]
    examined = [spec for spec in specs if spec["pool"] == site.pool and spec["deployment"] in examine]
    states = _states(site, examined)
    return [
        {
            "spec": spec,
            **(
                states.get(spec["name"], {}) | _secrets(site, spec, nonce)
                if spec["pool"] == site.pool
                else {}
            ),
        }
        for spec in specs
    ]


def await_replicas(site: Site, names: list[str], seconds: float) -> dict[str, Json]:
    """Returns as soon as one has failed or none is starting, and at the latest after about `seconds`."""
    specs = [spec for name in names if (spec := read_spec(site.replica_folder(name)))]
    deadline = time.monotonic() + seconds
    done: dict[str, Json] = {}
    while True:
        states = _states(site, [spec for spec in specs if spec["name"] not in done])
        done |= {name: state for name, state in states.items() if state["state"] != "starting"}
        starting = states.keys() - done.keys()
        if not starting or any(s["state"] != "ready" for s in done.values()) or time.monotonic() > deadline:
            break
        time.sleep(0.3)
    for name in starting:
        states[name]["log"] = states[name].get("log") or supervisor_of(site).log(name, 20, None)[0]
    return states | done


def fingerprint(nonce: str, secret: str) -> str:
    """Lets two sides compare a secret without sending it. It is new for each run, and never stored."""
    return hmac.new(nonce.encode(), secret.encode(errors="surrogateescape"), hashlib.sha256).hexdigest()


def _secrets(site: Site, spec: ReplicaSpec, nonce: str) -> Json:
    values = read_secrets(site.replica_folder(spec["name"]))
    return {"fingerprints": {name: fingerprint(nonce, value) for name, value in values.items()}}


def _states(site: Site, specs: list[ReplicaSpec]) -> dict[str, Json]:
    conditions = supervisor_of(site).conditions([spec["name"] for spec in specs])

    def state(spec: ReplicaSpec) -> Json:
        running, lasting = conditions[spec["name"]]
        run = read_run(site.replica_folder(spec["name"]))
        judged = _judge(site, spec, run) if running else {"state": "down", "reason": STOPPED}
        intact = lasting and definition_is_intact(site, spec["name"])
        return {**judged, "intact": intact, "crashes": run["crashes"]}

    with ThreadPoolExecutor(max(1, len(specs))) as threads:
        return dict(zip((spec["name"] for spec in specs), threads.map(state, specs)))


def _judge(site: Site, spec: ReplicaSpec, run: Json) -> Json:
    this_boot = run.get("identity", {}).get("bootId") == boot_id(Path("/"))
    phase = run["phase"] if this_boot else "exited"
    last_exit = {"reason": run["lastExit"]["what"], "log": run["lastExit"]["log"]} if run["crashes"] else {}
    if phase == "stopping":
        return {"state": "draining", "reason": "it is finishing its requests"}
    if phase == "serving":
        key = read_secrets(site.replica_folder(spec["name"])).get("VLLM_API_KEY")
        return dict(probe(local_url(spec), spec["servedModel"], key, PROBE_SECONDS)._asdict())
    if run["failedStarts"]:
        return {"state": "failed", **last_exit}
    if phase == "loading" and time.monotonic() - run["startedAt"] > spec["startSeconds"]:
        log = supervisor_of(site).log(spec["name"], 50, None)[0]
        return {
            "state": "failed",
            "reason": f"it is not serving after {spec['startSeconds']:g} s",
            "log": log,
        }
    return {"state": "starting", **last_exit}
