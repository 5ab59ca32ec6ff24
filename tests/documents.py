"""Builds documents for tests."""

import json

from gpufleet.cli.common import load, select

# Each character here is special to Jinja, a shell, systemd, supervisord or Kubernetes.
AWKWARD = (
    """{"a b": "it's \\"q\\"", """
    """"x": "$X ${Y} $(Z) $$ %n %%(here)s {{ 7*7 }} {% raw %} ; # `id` \\\\ é"}\n\tnext"""
)


def document(kind, name, **spec):
    return {"apiVersion": "gpufleet/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def profile(name="model", **spec):
    return document("ModelProfile", name, **{"model": "org/model", **spec})


def pool(name="rack", **spec):
    return document("Pool", name, **spec)


def deployment(name="chat", **spec):
    return document("ModelDeployment", name, **{"profile": "model", "pool": "rack", **spec})


def write(path, *documents):
    path.write_text(
        "\n---\n".join(json.dumps(each, indent=1, ensure_ascii=False) for each in documents) + "\n"
    )
    return str(path)


def goal_of(folder, *documents):
    (goal,) = select(load([write(folder / "fleet.yaml", *documents)]), None, None)
    return goal
