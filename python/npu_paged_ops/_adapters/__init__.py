"""Private. What the families of torch_npu's names share: one table, and all that hands its entries to PyTorch."""
