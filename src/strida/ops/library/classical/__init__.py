"""The domain ai.onnx.ml: trees, linear models and SVMs, and what prepares their inputs.

Where the specification is vague, these do as onnxruntime does, since that is what exporters are tested against.
"""
