"""Fused PyTorch optimizers with a quarter of the state.

The names in ``__all__`` are the public interface. So are those of ``leanstep.analysis``,
``leanstep.bnb``, ``leanstep.rule`` and ``leanstep.testing``; every other submodule is internal.
"""

from leanstep import analysis, rule, testing
from leanstep.analysis.adam import AnalysisAdam
from leanstep.engine.optimizer import Optimizer
from leanstep.estimation import estimate
from leanstep.optimizers.adafactor import Adafactor
from leanstep.optimizers.adagrad import Adagrad
from leanstep.optimizers.adam import Adam, AdamW
from leanstep.optimizers.ademamix import AdEMAMix
from leanstep.optimizers.came import CAME
from leanstep.optimizers.fairseq import FairseqAdam
from leanstep.optimizers.fairseq_adafactor import FairseqAdafactor
from leanstep.optimizers.lamb import LAMB
from leanstep.optimizers.lars import LARS
from leanstep.optimizers.lion import Lion
from leanstep.optimizers.muon import Muon
from leanstep.optimizers.normuon import NorMuon
from leanstep.optimizers.prodigy import Prodigy
from leanstep.optimizers.rmsprop import RMSprop
from leanstep.optimizers.schedule_free import AdamWScheduleFree
from leanstep.optimizers.sgd import SGD
from leanstep.optimizers.sm3 import SM3
from leanstep.optimizers.sparse_adam import SparseAdam
from leanstep.param_groups import parameter_groups

__version__ = "0.1.0"

__all__ = [
    "CAME",
    "LAMB",
    "LARS",
    "SGD",
    "SM3",
    "AdEMAMix",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "AnalysisAdam",
    "FairseqAdafactor",
    "FairseqAdam",
    "Lion",
    "Muon",
    "NorMuon",
    "Optimizer",
    "Prodigy",
    "RMSprop",
    "SparseAdam",
    "analysis",
    "estimate",
    "parameter_groups",
    "rule",
    "testing",
]

for _name in filter(lambda name: name[0].isupper(), __all__):
    globals()[_name].__module__ = __name__  # so that a pickle does not depend on where the class's file is
