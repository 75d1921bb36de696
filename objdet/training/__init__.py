"""Fine-tuning. `run.train` is the way in, and nothing else in objdet imports this package."""
