"""`checkpoint=`: keys that cover all that a call depends on, and a folder of results by key."""
