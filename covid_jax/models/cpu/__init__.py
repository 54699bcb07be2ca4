"""Convolutions reformulated for XLA's CPU backend. Each takes the same kernel as the native convolution."""
