"""Batched assignment, sampling, box coding and non-maximum suppression."""
