"""Accuracy metrics and plots."""
