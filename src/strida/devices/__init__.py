"""Where kernels run and tensors lie: a thin layer over the processor and over each GPU library."""
