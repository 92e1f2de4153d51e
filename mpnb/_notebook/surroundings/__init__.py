"""What every call brings, whatever its function: imports, settings and the values of modules."""
