"""The `cuda` platform: NVRTC and the driver."""
