"""The page of `kgauge explain`: findings, then charts, then HTML."""
