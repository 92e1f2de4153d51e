"""Reducers for the standard library's locks, values, pipes and sockets."""
