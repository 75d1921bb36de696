"""From a file's bytes to its tensors, with nothing in it executed."""
