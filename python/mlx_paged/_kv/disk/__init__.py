"""Chunks of host arrays in files, by key. It knows nothing of MLX or of tokens."""
