"""`python -m qdiff`."""

import sys

from qdiff.cli import main

sys.exit(main())
