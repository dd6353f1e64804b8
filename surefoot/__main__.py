"""Runs the `surefoot` command as `python -m surefoot`."""

import sys

from surefoot.engine.cli.main import main

sys.exit(main())
