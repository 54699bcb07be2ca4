"""Metrics, confidence intervals and model comparison. Everything here returns values and writes no files."""
