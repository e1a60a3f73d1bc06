"""Where kernels run: platforms, array views, the compile cache and `Kernel`."""
