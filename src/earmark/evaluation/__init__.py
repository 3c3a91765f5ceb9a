"""One run: poisoning, training, and the metrics of attacks and defenses."""
