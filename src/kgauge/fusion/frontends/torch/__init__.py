"""The stand-ins for torch tensors."""
