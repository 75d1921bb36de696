"""Reading annotated images."""
