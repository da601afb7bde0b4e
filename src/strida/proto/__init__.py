"""The model graph to and from ONNX's protobuf messages, for files and for the operators that ONNX defines."""
