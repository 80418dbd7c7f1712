"""The REST service and its client. docs/service.md is their manual."""
