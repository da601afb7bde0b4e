"""`python -m strida` is the `strida` command."""

from strida.cli import main

main()
