"""Datasets: finding cases (`sources`), preprocessing them once (`cache`) and splitting them by patient (`splits`)."""
