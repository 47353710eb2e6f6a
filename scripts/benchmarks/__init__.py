"""The sections of scripts/benchmark.py. Each takes a device, and yields its cases."""
