"""The operations, and `KVPool`."""
