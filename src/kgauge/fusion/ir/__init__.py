"""What a fused function computes, and over which index space."""
