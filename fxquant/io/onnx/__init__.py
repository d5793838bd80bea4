"""ONNX export. Each step writes its own form of standard ops; torch.onnx writes the float ops between regions.

Only `export` may be imported without the ONNX packages.
"""
