"""Reads a model's config and safetensors headers, from a folder or a hub. No weight is ever fetched."""
