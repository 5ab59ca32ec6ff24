"""The pool's record, in a ConfigMap."""

import base64
import gzip
import zlib

import msgspec
from msgspec.structs import replace

from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.model.record import Record, parse_record
from gpufleet.plan.cluster import names
from gpufleet.targets.cluster.client import Client

# A ConfigMap holds 1 MiB, which the history of a few hundred deployments would pass as plain JSON.
_KEY = "record.json.gz"


def read_record(client: Client, pool: str) -> Record:
    stored = _stored(client, pool)
    return _parsed(stored) if stored else Record()


def write_record(client: Client, pool: str, record: Record) -> Record:
    """Stores the successor of the record that was read, and returns it. An empty one is deleted."""
    stored = _stored(client, pool)
    if (_parsed(stored).number if stored else 0) != record.number:
        raise FleetError(f"another run changed the record of pool {pool}; run the command again")
    if replace(record, number=0) == Record():
        if stored:
            client.delete(stored)
        return Record()
    record = replace(record, number=record.number + 1)
    labels = {names.POOL: pool, "app.kubernetes.io/managed-by": names.FIELD_MANAGER}
    metadata = {"name": names.pool_object_name(pool), "labels": labels}
    data = {"binaryData": {_KEY: base64.b64encode(gzip.compress(msgspec.json.encode(record))).decode()}}
    if stored:
        client.update(stored | data)
    else:
        client.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, **data})
    return record


def _stored(client: Client, pool: str) -> Json | None:
    stored = client.get("ConfigMap", names.pool_object_name(pool))
    if stored and names.label(stored, names.POOL) != pool:
        raise FleetError(
            f"{names.key_of(stored)} exists and was not made by gpufleet; remove it, or rename the pool"
        )
    return stored


def _parsed(stored: Json) -> Record:
    where = names.key_of(stored)
    try:
        fields = msgspec.json.decode(gzip.decompress(base64.b64decode(stored["binaryData"][_KEY])), type=Json)
    except (KeyError, ValueError, OSError, EOFError, zlib.error) as error:
        raise FleetError(
            f"{where}: the pool's record is damaged; delete it, and `apply` takes up what runs"
        ) from error
    return parse_record(fields, where)
