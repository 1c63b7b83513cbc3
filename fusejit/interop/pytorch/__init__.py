"""Compiled functions on PyTorch's tensors. Imported only once the caller has PyTorch."""
