"""The layers and trunks that every model shares."""
