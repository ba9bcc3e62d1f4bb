"""Runs random shapes of every operation on many kinds of data, from several threads: `make soak`.

It fails on a wrong answer, on a hang, or if memory grows while compiled calls are repeated.
"""

import ctypes
import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from tests.soak.run import main

# Unless this is set, glibc comes to keep freed blocks of up to 32 MiB, which look like a leak.
M_MMAP_THRESHOLD = -3
ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10)
sys.exit(main())
