"""The public optimizers, and the one base that runs them."""
