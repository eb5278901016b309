"""Find out whether quantized optimizer state is safe for a model: observe one run, and read the report."""

from leanstep.analysis.codings import Code
from leanstep.analysis.drift import Observer, observe
from leanstep.analysis.findings import Report, report

__all__ = ["Code", "Observer", "Report", "observe", "report"]
