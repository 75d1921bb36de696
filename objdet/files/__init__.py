"""Plumbing for files: paths, the cache, text, folders and atomic writes."""
