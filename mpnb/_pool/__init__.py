"""A pool's jobs, and how they are shared out among its workers."""
