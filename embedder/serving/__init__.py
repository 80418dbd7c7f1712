"""The model server, which runs the rewards' frozen models in this process or in a pool of Ray actors."""
