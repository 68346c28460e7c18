"""Training, validation and inference.

This file imports nothing, so that `run_directory` loads without PyTorch.
"""
