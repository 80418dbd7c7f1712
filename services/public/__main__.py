"""`python -m capcritic`."""

from capcritic.services.cli import main

main()
