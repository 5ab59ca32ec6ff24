"""What gpufleet knows of vLLM."""
