"""The one retry policy."""

import tenacity

from gpufleet.model.errors import TransientError

retry_transient = tenacity.retry(
    retry=tenacity.retry_if_exception_type(TransientError),
    wait=tenacity.wait_random_exponential(multiplier=0.5, max=5),
    stop=tenacity.stop_after_attempt(4) | tenacity.stop_after_delay(30),
    reraise=True,
)
