"""Many images at once: folders, result files, evaluation and Ray."""
