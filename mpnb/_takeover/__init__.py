"""`install()`: other libraries' processes become mpnb's."""
