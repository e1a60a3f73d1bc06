"""`fuse` on torch tensors: spellings, autograd, and `torch.compile`."""
