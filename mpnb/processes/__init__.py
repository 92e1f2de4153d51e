"""`Process`, and the queues, pipes, locks and values that connect processes."""
