"""What steps write their ONNX forms with. Nothing here imports an ONNX package; `io/onnx` makes the file."""
