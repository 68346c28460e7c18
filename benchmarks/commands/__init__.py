"""Subcommands of `python -m benchmarks`.

Each module defines `add_arguments(parser)` and `run_benchmark(args)`.
"""
