"""From a zoo name or a file to a spec, tensors and class names.

`resolve` is the way in: `finding` reads a file and asks its origin for a recipe, `naming` names the
classes, and `convert` puts the tensors under objdet's keys.
"""
