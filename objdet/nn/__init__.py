"""The layers and backbones that every model shares."""
