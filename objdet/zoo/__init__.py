"""The manifest of pretrained models, and the one path by which they are downloaded."""
