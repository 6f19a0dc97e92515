"""`python -m memotable`."""

import sys

from memotable.run.commands import main

if __name__ == "__main__":
    sys.exit(main())
