"""The HTTP reward service and its Python client. docs/service.md is their manual.

A request passes through the middleware to a route in `app`, which calls `RewardService`. The service gets the reference
set from the `Catalog`, and does the scoring on a work queue or, for a small request, in a batch with others.
"""
