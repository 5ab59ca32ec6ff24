#!/usr/bin/python3 -IS
"""Stands in front of crun and runc in a host, and lowers a container's limits to the host's own.

Root in a container may not raise a limit, so `--ulimit memlock=-1` would fail here and on no real host.
"""

import json
import os
import resource
import sys
from pathlib import Path

if __name__ == "__main__":
    if "--bundle" in sys.argv:
        path = Path(sys.argv[sys.argv.index("--bundle") + 1], "config.json")
        config = json.loads(path.read_text())
        for limit in config["process"].get("rlimits", []):
            _, ceiling = resource.getrlimit(getattr(resource, limit["type"]))
            if ceiling != resource.RLIM_INFINITY:
                limit.update(soft=min(limit["soft"], ceiling), hard=min(limit["hard"], ceiling))
        path.write_text(json.dumps(config))
    runtime = Path(sys.argv[0].replace("/usr/local/", "/usr/"))
    os.execv(runtime, [runtime, *sys.argv[1:]])
