"""`python -m torch_tiers` is the `torch-tiers` command."""

import sys

from torch_tiers.cli import main

sys.exit(main())
