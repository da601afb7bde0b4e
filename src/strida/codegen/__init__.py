"""From primitives to kernels. What the CPU and the GPUs share lies here, and the rest in `cpu` and `gpu`."""
