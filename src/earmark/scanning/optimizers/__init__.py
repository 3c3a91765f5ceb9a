"""The black-box and gradient optimizers of trigger inversion."""
