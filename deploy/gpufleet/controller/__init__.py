"""`apply` in a loop, with probes, repairs, load tests and metrics."""
