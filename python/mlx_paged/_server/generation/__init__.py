"""The generating thread, and all else that touches MLX.

generator     the thread: it loads a model when told to, and steps its engine
mailbox       carries the engine's updates to the event loop
ranks         keeps the other ranks of a sharded model in step with rank 0
submission    a request on its way to the engine
model         a loaded model
images        their pixels and embeddings
catalog       from the names in a request to folders
"""
