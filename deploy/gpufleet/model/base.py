"""The base of every value that is read from a document, stored, or printed as JSON."""

import msgspec


class Value(msgspec.Struct, frozen=True, rename="camel"):
    """Frozen, and spelled in camelCase outside Python. Subclasses repeat `frozen` and `kw_only`."""
