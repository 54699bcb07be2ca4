"""The pipeline behind `predict` and `measure`, and the results directory that it maintains."""
