"""Objects to messages and back: notebook code and state, tensors, exceptions."""
