"""The definitions and globals that a function uses: captured here, and restored in a child."""
