"""In a clone, the modules at the root are part of this package. The wheel has them inside it."""

from pathlib import Path

__path__.append(str(Path(__file__).parents[1]))
