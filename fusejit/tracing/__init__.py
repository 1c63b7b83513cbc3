"""Tracers, the memory that they share, and the trace that records what is done to them."""
