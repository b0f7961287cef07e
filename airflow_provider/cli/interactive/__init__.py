"""Shells and dev spaces."""
