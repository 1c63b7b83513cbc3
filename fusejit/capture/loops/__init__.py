"""Python's loops and branches, rewritten so that tracing can follow each of them once."""
