"""Where a request is answered: in this process, in a pool of Ray actors, or by a service."""
