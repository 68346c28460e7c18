"""Annotations, images and splits. Nothing here imports PyTorch or OpenMMLab."""
