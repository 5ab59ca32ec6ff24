"""An Ansible module that unpacks gpufleet's host code and hands it one request."""

import base64
import importlib
import json
import sys
import tempfile

from ansible.module_utils.basic import AnsibleModule

DOCUMENTATION = """
module: gpufleet_agent
short_description: Run gpufleet's host code
description: Carries out the operations of one request. Nothing stays on the host unless one of them needs it.
author: The gpufleet contributors
options:
  archive: {description: The host code as a zip file in base64., type: str, required: true}
  request: {description: The operations., type: json, required: true}
  secrets: {description: Secret values by deployment and name., type: json, default: "{}"}
  root: {description: The folder under which GPUs and settings are found., type: path, default: /}
  check: {description: Whether an error in the reply fails the task., type: bool, default: true}
  login: {description: Returned as it is., type: dict, default: {}}
"""


def main() -> None:
    module = AnsibleModule(
        argument_spec={
            "archive": {"type": "str", "required": True, "no_log": True},
            "request": {"type": "json", "required": True},
            "secrets": {"type": "json", "default": "{}", "no_log": True},
            "root": {"type": "path", "default": "/"},
            "check": {"type": "bool", "default": True},
            "login": {"type": "dict", "default": {}},
        },
        supports_check_mode=True,
    )
    if sys.version_info < (3, 9):  # noqa: UP036 (Ansible itself runs on 3.8)
        module.fail_json(msg="gpufleet needs Python 3.9 or newer here; set ansible_python_interpreter")
    request, archive = json.loads(module.params["request"]), base64.b64decode(module.params["archive"])
    request["site"].setdefault("root", module.params["root"])
    with tempfile.NamedTemporaryFile(suffix=".pyz") as file:
        file.write(archive)
        file.flush()
        sys.path.insert(0, file.name)
        agent = importlib.import_module("gpufleet_agent.agent")
        reply = agent.handle(request, json.loads(module.params["secrets"]), archive)
    if reply["error"] and module.params["check"]:
        module.fail_json(msg=reply["error"])
    changed = any(isinstance(result, dict) and result.get("changed") for result in reply["results"])
    # In base64, because Ansible blanks any part of a result that happens to equal a no_log value.
    encoded = base64.b64encode(json.dumps(reply).encode()).decode()
    module.exit_json(changed=changed, reply=encoded, login=module.params["login"], invocation={})


if __name__ == "__main__":
    main()
