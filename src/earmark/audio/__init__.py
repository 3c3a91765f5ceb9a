"""Decoding, feature extractors (front ends) and audio effects: batched, on any device."""
