"""The terminal chat. Only `worker` touches MLX, and only once the screen is up."""
