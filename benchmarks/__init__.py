"""Accuracy, speed and scalability benchmarks. `python -m benchmarks --help` lists the commands."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
