"""The parent's side: scheduling, the driver thread, and links to children."""
