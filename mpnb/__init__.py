"""torch.multiprocessing that works in Jupyter."""
