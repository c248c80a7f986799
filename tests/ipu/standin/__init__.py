"""A strict test double of the Poplar SDK, on which the unchanged IPU op sources run.

It checks how we use the SDK, as far as its open sources tell. It is not an emulator: it knows
nothing of time, and has only a model of memory, in cpp/memory.hpp.
"""

from pathlib import Path

SITE = Path(__file__).with_name("site")  # on `sys.path`, it makes `import poptorch` work
