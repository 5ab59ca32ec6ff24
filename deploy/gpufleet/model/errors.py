"""Failures that the user reads as a message, and the exit codes that go with them."""

from enum import IntEnum


class ExitCode(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    CHANGES_PENDING = 3
    NEEDS_DECISION = 4
    INTERRUPTED = 130


class FleetError(Exception):
    """An operation failed. The message says where, what, and how to go on."""

    exit_code = ExitCode.FAILED


class InputError(FleetError):
    """A document, a flag or a file is wrong. Nothing was changed."""

    exit_code = ExitCode.BAD_INPUT


class TransientError(FleetError):
    """A failure that may pass by itself, of a call that is safe to repeat."""
