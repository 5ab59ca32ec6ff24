from tests.cli.conftest import gpufleet, through_ansible  # noqa: F401
