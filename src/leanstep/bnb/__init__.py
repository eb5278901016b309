"""bitsandbytes' optimizers, embeddings and quantizers, on leanstep: `import leanstep.bnb as bnb`."""

from leanstep.bnb import functional, nn, optim

__all__ = ["functional", "nn", "optim"]
