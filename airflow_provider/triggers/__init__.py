"""Waiting in the triggerer. This is the only asynchronous code."""
