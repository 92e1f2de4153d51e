"""Other libraries' private names, in a file for each library. tests/compat pins them."""
