"""What gpufleet knows of GPUs."""
