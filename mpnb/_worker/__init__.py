"""What runs in a child: its start, its task loop and its output."""
