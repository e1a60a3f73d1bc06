"""Zones, GPU activity and in-kernel scopes on one clock."""
