"""Calls with other libraries' arrays."""
