"""Any child, seen from its parent."""
