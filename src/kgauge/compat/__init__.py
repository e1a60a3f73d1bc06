"""Every private name of another library that kgauge uses. No module here imports its library until it is asked."""
