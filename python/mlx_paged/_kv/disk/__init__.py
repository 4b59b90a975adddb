"""Prefixes in files. docs/prefixes.md describes the format.

tier          what the prefix cache calls; with saving, pacing and loading
layout        cuts a manager's caches into records; index gives their keys, and checkpoint the rest
store         host arrays by key. It and the other modules know nothing of MLX or of tokens
"""
