"""The probe with which kubelet finds a hung engine, with no controller running."""

import math

from gpufleet.engine.command import url_scheme
from gpufleet.host.files import Json
from gpufleet.host.replicas.watchdog import PROBES_PER_HANG, hang_seconds
from gpufleet.model.launch import Launch
from gpufleet.plan.cluster.names import ENGINE_PORT

# The heart of host/judgement.py, short enough to stand in every pod. Any answer to the request counts,
# since a restart would not mend a refusal. No dollar signs: kubelet expands them.
_SCRIPT = """\
import os, re, ssl, sys, time, urllib.request as web
url, seconds = sys.argv[1], float(sys.argv[2])
client = web.build_opener(web.ProxyHandler({}), web.HTTPSHandler(context=ssl._create_unverified_context()))
key = os.environ.get("VLLM_API_KEY", "").strip()
def call(path, body=None):
    headers = {"Content-Type": "application/json", "Authorization": "Bearer " + key}
    try:
        return client.open(web.Request(url + path, body, headers), timeout=seconds).read().decode()
    except web.HTTPError:
        return ""
def find(names, page):
    return re.findall(r"(?m)^vllm[:_](?:%s)(?:{.*})? (\\S+)" % names, page)
def stop_if_moved():
    names = "(?:generation|prompt)_tokens_total|(?:kv|gpu)_cache_usage_perc"
    if find(names, call("/metrics")) != find(names, first):
        sys.exit()
first = call("/metrics")
if 'sleep_state="awake"} 0' in first or not find("num_requests_running", first):
    sys.exit()
if any(map(float, find("num_requests_(?:running|waiting)", first))):
    time.sleep(seconds / 10)
    stop_if_moved()
try:
    if "choices" not in call("/v1/completions", b'{"prompt": "Hello", "max_tokens": 1}'):
        call("/v1/embeddings", b'{"input": "Hello"}')
except OSError:
    stop_if_moved()
    sys.exit("the engine made no token in %g s" % seconds)
"""


def liveness_probe(launch: Launch) -> Json:
    scheme, limit = url_scheme(launch), hang_seconds(launch.env)
    if not limit:
        health = {"path": "/health", "port": "http", "scheme": scheme.upper()}
        return {"httpGet": health, "periodSeconds": 30, "timeoutSeconds": 30, "failureThreshold": 6}
    period = math.ceil(limit / PROBES_PER_HANG)
    return {
        "exec": {"command": ["python3", "-c", _SCRIPT, f"{scheme}://127.0.0.1:{ENGINE_PORT}", str(period)]},
        "periodSeconds": period,
        "timeoutSeconds": 2 * period + 5,
        "failureThreshold": PROBES_PER_HANG,
    }
