"""Processes, channels and shared memory. Nothing here knows about torch."""
