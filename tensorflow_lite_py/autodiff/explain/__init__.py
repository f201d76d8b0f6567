"""Reads what the pass made of a step. The pass knows nothing of this."""

from ._explain import explain, explain_traced
from ._report import ExplainReport, TableReport
