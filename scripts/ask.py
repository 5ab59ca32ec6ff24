"""Asks the first replica in some documents a question: ask.py PATH QUESTION."""

import json
import subprocess
import sys
import urllib.request


def main(path: str, question: str) -> None:
    status = subprocess.check_output([sys.executable, "-m", "gpufleet", "status", path, "-o", "json"])
    url = json.loads(status)[0]["replicas"][0]["url"]
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 40, "temperature": 0}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(request, timeout=120) as reply:
        print(f"\n> {question}\n{json.load(reply)['choices'][0]['message']['content']}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
