"""`python -m holon_bus.server`: obtain nats-server if need be, and print its path."""

import sys

from holon.records import HolonError
from holon_bus.server.binary import find_server

if __name__ == "__main__":
    try:
        print(find_server())
    except HolonError as error:
        sys.exit(str(error))
