"""Measuring a model, or a results file, against annotations."""
