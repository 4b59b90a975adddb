"""`mlx-paged serve`. The protocol, templates, sampling and batching are mlx-lm's.

http         takes a request and makes it a job
scheduler    the generating thread: loads models, and starts jobs in order
engine       one model's running jobs, and the budget that they share
unbatched    the jobs that mlx-lm serves one at a time
"""
