"""Runs the command line as `python -m capcritic`."""

from capcritic.services.cli.main import main

main()
