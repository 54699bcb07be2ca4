"""Cohort analysis: joins a results directory with a clinical file, and relates the CT measures to an outcome."""
