"""safetensors, which loads files into PyTorch's tensors and holds no device memory itself."""
