"""The entry point of `python -m benchmarks.gpu_check`."""

import sys

from benchmarks.gpu_check.runner import main

sys.exit(main())
