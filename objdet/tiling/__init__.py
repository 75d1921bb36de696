"""Huge images: planning tiles, and merging what is found in them."""
