"""The names of bitsandbytes' Adam family, on leanstep's kernels: `import leanstep.bnb as bnb`."""

from leanstep.bnb import functional, nn, optim

__all__ = ["functional", "nn", "optim"]
