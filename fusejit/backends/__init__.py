"""Code generators and the devices that run their kernels."""
