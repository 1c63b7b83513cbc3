"""Loops over arrays, expanded into the scalar statements of a nest."""
