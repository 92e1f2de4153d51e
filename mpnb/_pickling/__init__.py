"""Objects to bytes and back: definitions, tensors, arrays and exceptions. It knows no pool."""
