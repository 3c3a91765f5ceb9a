"""Listening tests: generation and scoring."""
