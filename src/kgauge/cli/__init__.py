"""The `kgauge` command. Each subcommand has its own module."""
