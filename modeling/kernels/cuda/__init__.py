"""Kernels for CUDA. The modules named triton_* need Triton, so they are imported where they are used."""
