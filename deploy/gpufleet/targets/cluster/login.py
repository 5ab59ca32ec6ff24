"""Finds the API server and the credentials for it."""

import logging
import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from kubernetes import config
from kubernetes.client import Configuration
from kubernetes.config import incluster_config, kube_config

from gpufleet.model.errors import FleetError, InputError
from gpufleet.plan.cluster.names import dig
from gpufleet.spec.cluster import KubernetesCluster
from gpufleet.spec.problems import suggest

PLUGIN_SECONDS = 120  # some wait for a person at a browser


@dataclass(frozen=True)
class Login:
    configuration: Any
    namespace: str
    source: str  # for messages
    in_cluster: bool = False

    def headers(self) -> dict[str, str]:
        """Asked for each call, because tokens expire."""
        return {each["key"]: each["value"] for each in self.configuration.auth_settings().values()}


def log_in(cluster: KubernetesCluster) -> Login:
    paths = cluster.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    if any(Path(path).expanduser().is_file() for path in paths.split(os.pathsep) if path):
        return _from_kubeconfig(paths, cluster)
    # A pool that names its cluster must never land in whichever one gpufleet happens to run in.
    if cluster.kubeconfig or cluster.context or incluster_config.SERVICE_HOST_ENV_NAME not in os.environ:
        raise InputError(
            f"there is no kubeconfig at {paths}; set $KUBECONFIG, or kubernetes.kubeconfig in the Pool"
        )
    configuration = Configuration()
    try:
        config.load_incluster_config(configuration)
        own = Path(incluster_config.SERVICE_TOKEN_FILENAME).with_name("namespace").read_text().strip()
    except (config.ConfigException, OSError) as error:
        raise InputError(f"there is no kubeconfig, and this pod has no service account: {error}") from error
    return Login(configuration, cluster.namespace or own, "this pod's service account", in_cluster=True)


def _from_kubeconfig(paths: str, cluster: KubernetesCluster) -> Login:
    try:
        merged = kube_config.KubeConfigMerger(paths).config
        known = [context["name"] for context in merged["contexts"].value]
        name = cluster.context or merged.safe_get("current-context") or ""
        if name not in known:
            what = f'has no context "{name}"' if name else "has no current context; set kubernetes.context"
            raise InputError(f"{paths} {what}{suggest(name, known)}")
        loader = kube_config.KubeConfigLoader(merged, active_context=name, config_base_path=None)
        context = loader.current_context["context"]
        users = (
            each.value.get("user") for each in merged["users"].value if each["name"] == context.get("user")
        )
        plugin = dig(next(users, None), "exec", "command")
        source = f"context {name}" + (f" and its credential plugin {plugin}" if plugin else "")
        return Login(_load(loader, source), cluster.namespace or context.get("namespace", "default"), source)
    except yaml.YAMLError:
        raise InputError(f"{paths} is not YAML") from None  # the library's message would quote credentials
    except (config.ConfigException, OSError) as error:
        # The library's messages can end in a dump of the entry, with its credentials.
        raise InputError(f"{paths} cannot be used: {str(error).partition('{')[0]}") from None
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError(f"{paths} is not a kubeconfig") from None


class _Complaints(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.module == "kube_config":
            self.messages.append(record.getMessage())


def _load(loader: Any, source: str) -> Any:
    """The library gives a credential plugin no time limit, and only logs its failure."""
    configuration, complaints = Configuration(), _Complaints()
    done: Future[None] = Future()

    def load() -> None:
        try:
            done.set_result(loader.load_and_set(configuration))
        except Exception as error:
            done.set_exception(error)

    logging.root.addHandler(complaints)
    try:
        threading.Thread(target=load, daemon=True).start()
        done.result(PLUGIN_SECONDS)
    except TimeoutError:
        raise FleetError(f"{source}: no credentials came in {PLUGIN_SECONDS} s") from None
    finally:
        logging.root.removeHandler(complaints)
    if complaints.messages:
        raise FleetError(f"{source}: logging in failed: {complaints.messages[0]}")
    return configuration
