import os
import sys

# `python -m` puts the working folder first, where a run's own files could pass for libraries.
if sys.path[0] == os.getcwd():  # noqa: PTH109
    sys.path.pop(0)

from mirage_tl.cli import main

raise SystemExit(main())
