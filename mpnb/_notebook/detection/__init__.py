"""Whether a value has changed: in the notebook between calls, or in a child under its tasks."""
