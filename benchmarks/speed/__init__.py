"""The workload and instrumentation that the speed benchmarks share."""
