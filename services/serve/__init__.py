"""The `capcritic serve` command, which starts the reward service and its worker processes."""
