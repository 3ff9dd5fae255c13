"""torch.compile on the device. Nothing imports this until a graph with its tensors is compiled."""
