"""The server, against mlx-lm's."""
