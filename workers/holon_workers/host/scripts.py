"""Starts one of the host's small scripts in a Python that has loaded nothing else."""

import sys
from types import ModuleType

# Given the file, Python would compile it each time. This uses its cached bytecode.
_LOAD = (
    "import sys; from _frozen_importlib_external import SourceFileLoader as Loader; "
    "exec(Loader('__main__', sys.argv.pop(1)).get_code('__main__'))"
)


def command(script: ModuleType) -> list[str]:
    return [sys.executable, "-I", "-S", "-c", _LOAD, str(script.__file__)]
