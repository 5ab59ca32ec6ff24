"""Reads and changes a host's settings."""

from .observation import observe
from .state import boot_failure
from .verbs import apply, boot, confirm, reboot

__all__ = ["apply", "boot", "boot_failure", "confirm", "observe", "reboot"]
