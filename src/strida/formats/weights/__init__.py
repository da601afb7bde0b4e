"""Files that hold named tensors but no graph."""
