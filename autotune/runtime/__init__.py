"""What a call touches: the decorator, the lookup, the launch and `torch.compile`."""
