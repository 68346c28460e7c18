"""Building optimizers, and the atomic optimizer step."""
