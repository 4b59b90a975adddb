"""Whole models under mlx-lm: speed, memory and quality."""
