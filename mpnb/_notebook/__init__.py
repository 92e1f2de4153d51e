"""The notebook as it is at a call: captured here, and restored in a child."""
