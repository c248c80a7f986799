"""What operations become in an export: versioned custom ops, or nodes of ONNX."""
