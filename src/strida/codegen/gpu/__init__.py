"""Kernels for GPUs, in any of their languages."""
