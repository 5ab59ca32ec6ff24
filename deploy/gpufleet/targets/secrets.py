"""Reads the values behind a deployment's secret references."""

import os
from pathlib import Path

from gpufleet.model.errors import InputError
from gpufleet.spec.objects import ModelDeployment

MAX_SECRET_BYTES = 64 * 1024


def available_secrets(deployment: ModelDeployment) -> dict[str, str]:
    """The secrets that this machine has. The others keep the value with which they were deployed."""
    values = {
        name: os.environ.get(ref.env, "") if ref.env else _from_file(deployment, name)
        for name, ref in deployment.secrets.items()
        if not ref.kubernetes_secret
    }
    return {name: value for name, value in values.items() if value}


def _from_file(deployment: ModelDeployment, name: str) -> str:
    path = Path(deployment.secret_files[name])
    where = f"{deployment.name}: secret {name}: {path}"
    try:
        with path.open(encoding="utf-8-sig") as file:
            value = file.read(MAX_SECRET_BYTES + 1)
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise InputError(f"{where} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError:
        raise InputError(f"{where} is not UTF-8 text") from None
    if len(value) > MAX_SECRET_BYTES or "\0" in value:
        raise InputError(f"{where} must be text of at most {MAX_SECRET_BYTES // 1024} KiB")
    return value.strip()
