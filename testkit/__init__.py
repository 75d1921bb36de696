"""What the tests and the benchmarks share: recordings, seeded models and stand-ins."""
