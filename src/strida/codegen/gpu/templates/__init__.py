"""The generators of kernels, and the parts that they are made of."""
