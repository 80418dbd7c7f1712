"""Runs a compose file's services until it is interrupted, and follows the learner's log.

Usage: python -m capcritic.services.emulator COMPOSE_FILE FOLDER
"""

import os
import signal
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from capcritic.common.console import say
from capcritic.common.errors import CapcriticError
from capcritic.services.emulator.local_stack import LocalStack

# The ports inside the containers, as the compose file has them.
_DASHBOARD_PORT = 8265
_ENDPOINT_PORT = 8000


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    compose_file, folder = map(Path, sys.argv[1:])
    with closing(LocalStack(compose_file, folder, os.environ)) as stack, suppress(KeyboardInterrupt):
        say(f"Starting. Each service's log is in {folder / 'logs'}.")
        stack.up()

        dashboard_url = stack.url(_DASHBOARD_PORT)
        endpoint_url = stack.url(_ENDPOINT_PORT)
        say(f"The Ray dashboard is at {dashboard_url}; `capcritic token {folder / 'secrets'}` prints its token.")
        say(f"The endpoint is at {endpoint_url}; add `--of api` to that command for its key. Ctrl-C stops everything.")

        with stack.log("learner-1").open() as log:
            while True:
                sys.stderr.write(log.read())
                time.sleep(0.5)


if __name__ == "__main__":
    try:
        main()
    except CapcriticError as error:
        sys.exit(f"Error: {error}")
