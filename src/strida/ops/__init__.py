"""Each ONNX operator as a short function over the primitives. Lowering is also the shape inference."""
