"""Backdoor removal by adversarial self-distillation, from a few trusted clips alone."""
