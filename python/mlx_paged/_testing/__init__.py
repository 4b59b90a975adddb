"""The reference, problems, workloads and timing, for the commands, tests/ and benchmarks/."""
