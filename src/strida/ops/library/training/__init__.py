"""Gradients, and the optimisers of ONNX. Differentiating the primitives covers every operator of every format."""
