"""Paths over alpha, and cross-validation."""
