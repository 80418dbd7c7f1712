"""Runs the services of docker-compose.yml as local processes, for `make cluster` on a machine without Docker."""
