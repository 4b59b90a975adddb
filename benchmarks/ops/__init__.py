"""The operations, alone and against their peers."""
