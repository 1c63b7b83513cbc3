"""Ops that hold inner graphs, each with its gradient."""
