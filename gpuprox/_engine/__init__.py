"""Engines that run a declaration. None of them names a measure."""
