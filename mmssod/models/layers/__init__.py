"""Fused layers and the flattened feature pyramid."""
