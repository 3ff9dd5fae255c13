"""`python -m smalt` is the `smalt` command."""

import sys

from smalt.cli import main

sys.exit(main())
