"""Training recipes, the training loop for classifiers, and batched inference."""
