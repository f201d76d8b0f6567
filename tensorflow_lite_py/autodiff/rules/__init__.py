"""What the pass does with each primitive. Importing a module here registers its rules."""

from . import _arithmetic, _calls, _kernels, _lazy, _lookups, _loops, _reductions, _shapes
from ._registry import RULES
