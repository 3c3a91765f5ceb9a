"""The search space of trigger inversion: parameterized audio transforms."""
