"""`python -m helpers` is `seetell`."""

from helpers.cli import main

raise SystemExit(main())
