"""Explicit LLVM vector code, run on a thread pool."""
