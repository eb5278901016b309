"""Fused PyTorch optimizers with a quarter of the state.

The names in ``__all__`` are the public interface. So are those of ``leanstep.analysis`` and
``leanstep.bnb``; every other submodule is internal.
"""

from leanstep import analysis
from leanstep.analysis.adam import AnalysisAdam
from leanstep.groups import parameter_groups
from leanstep.optimizers.adam import Adam, AdamW
from leanstep.optimizers.fairseq import FairseqAdam
from leanstep.optimizers.sm3 import SM3

__version__ = "0.1.0"

__all__ = ["SM3", "Adam", "AdamW", "AnalysisAdam", "FairseqAdam", "analysis", "parameter_groups"]
