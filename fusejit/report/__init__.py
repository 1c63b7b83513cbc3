"""What a call runs and what it costs, as text and as HTML."""

from fusejit.report.comparison import benchmark
from fusejit.report.explanation import explain

__all__ = ["benchmark", "explain"]
