"""vllm-project/recipes: its YAML sources and its published JSON."""
