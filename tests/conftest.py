import os

from hypothesis import Phase, settings

os.environ["GPUFLEET_HUB_TIMEOUT"] = "0"  # preflight asks no hub, unless a test has started one

# Seeded, and without shrinking, which can take minutes when each example plans a fleet.
settings.register_profile(
    "gpufleet", derandomize=True, deadline=None, database=None, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("gpufleet")
