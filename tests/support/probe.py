"""The process that tests/test_warm.py starts: it runs the source that it is given."""

import sys

exec(sys.argv[1])
