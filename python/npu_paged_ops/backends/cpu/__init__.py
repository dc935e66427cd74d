"""Private. The reference backend: plain PyTorch that defines every operator. It runs on CUDA tensors too."""
