"""The ONNX decoders that optimum and onnxruntime-genai export, rewritten to keep their cache in place."""
