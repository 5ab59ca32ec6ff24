#!/usr/bin/python
"""An Ansible module that unpacks gpufleet's host code and hands it one request.

It is of the JSONARGS kind, into whose text Ansible pastes the arguments. One built on AnsibleModule would
have fifty library files packed, sent and compiled at every call, which takes longer than the work.
"""

import sys

if "" in sys.path:  # root must not import from the login user's folder
    sys.path.remove("")

import base64
import importlib
import json
import tempfile

DOCUMENTATION = """
module: gpufleet_agent
short_description: Run gpufleet's host code
description: Carries out the operations of one request. Nothing stays on the host unless one of them needs it.
author: The gpufleet contributors
options:
  archive: {description: The host code as a zip file in base64., type: str, required: true}
  request: {description: The operations as JSON in base64., type: str, required: true}
  secrets: {description: Secret values by deployment and name as JSON in base64., type: str, required: true}
  root: {description: The folder under which GPUs and settings are found., type: str, required: true}
  check: {description: Whether an error in the reply fails the task., type: bool, required: true}
  login: {description: Returned as it is., type: dict, required: true}
"""

# JSON never has three unescaped quotes in a row, so no value can end this string.
ARGUMENTS = r"""<<INCLUDE_ANSIBLE_MODULE_JSON_ARGS>>"""


def run(arguments: dict) -> dict:
    if sys.version_info < (3, 9):  # noqa: UP036 (Ansible itself runs on 3.8)
        return {"failed": True, "msg": "gpufleet needs Python 3.9 or newer; set ansible_python_interpreter"}
    archive, request, secrets = (
        base64.b64decode(arguments[key]) for key in ("archive", "request", "secrets")
    )
    request = json.loads(request)
    request["site"].setdefault("root", arguments["root"])
    with tempfile.NamedTemporaryFile(suffix=".pyz") as file:
        file.write(archive)
        file.flush()
        sys.path.insert(0, file.name)
        reply = importlib.import_module("gpufleet_agent.agent").handle(request, json.loads(secrets), archive)
    if reply["error"] and arguments["check"]:
        return {"failed": True, "msg": reply["error"]}
    return {
        "changed": any(isinstance(result, dict) and result.get("changed") for result in reply["results"]),
        # As one string, which Ansible neither searches nor copies value by value.
        "reply": base64.b64encode(json.dumps(reply).encode()).decode(),
        "login": arguments["login"],
    }


if __name__ == "__main__":
    print(json.dumps(run(json.loads(ARGUMENTS))))
