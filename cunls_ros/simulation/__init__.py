"""Simulated scenes and sequences with known answers."""
