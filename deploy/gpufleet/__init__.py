"""A declarative deployment manager for vLLM serving fleets.

The supported interface is the command line. `__version__` is the only public Python name.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
