"""`python -m leanstep` is the `leanstep` command."""

from leanstep.cli import main

main()
