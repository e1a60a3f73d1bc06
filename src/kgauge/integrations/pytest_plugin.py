"""The `kgauge_bench` fixture. pytest loads this module in every project that has kgauge, so it imports little."""
