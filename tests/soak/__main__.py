"""Runs random shapes of every operation on many kinds of data, from several threads: `make soak`.

It fails on a wrong answer, on a hang, or if memory grows while compiled calls are repeated.
"""

import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from tests.soak.run import main

sys.exit(main())
