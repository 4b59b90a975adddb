"""Workloads and timing, for `mlx-paged bench`, `mlx-paged tune` and benchmarks/."""
