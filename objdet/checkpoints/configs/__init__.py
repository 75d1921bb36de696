"""What the origins share for reading a training config: its files, its keys and its values."""
