"""`fuse` and the `torch.compile` backend. A function passes through frontends, ir, schedule, codegen and launch."""
