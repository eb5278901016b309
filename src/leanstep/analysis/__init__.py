"""Find out whether quantized optimizer state is safe for a model: observe one run, and read the report."""

from leanstep.analysis.drift import Observer, observe
from leanstep.analysis.findings import Report, report
from leanstep.codecs import Codec as Code

__all__ = ["Code", "Observer", "Report", "observe", "report"]
