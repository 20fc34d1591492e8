"""A controller where it runs: called from Python, or written out as ONNX or C."""
