"""`python -m endoshot`, which is how torchrun starts it."""

import sys

from endoshot.engine.cli import main

if __name__ == "__main__":
    sys.exit(main())
