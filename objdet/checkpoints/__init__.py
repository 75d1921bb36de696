"""From a zoo name or a file to a spec, tensors and class names."""
