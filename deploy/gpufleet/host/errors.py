"""The failure that host code reports to whoever called it."""


class HostError(Exception):
    """The message is shown to the user after the host's name."""
