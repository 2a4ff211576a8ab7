"""What tests and benchmarks share: engine builds, stand-in cards and small models."""
