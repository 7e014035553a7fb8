"""Translate NVRTC's PTX to C that runs one thread of a kernel.

`parser` reads the text and `translator` writes the C. Each instruction is looked up in `table`, which the families
(`control`, `memory`, `floats`, `integers`, `comparisons`, `conversions`) fill with one small function for each.
"""

from .parser import UnsupportedPTXError
from .translator import translate

__all__ = ["UnsupportedPTXError", "translate"]
