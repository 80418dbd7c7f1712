"""The model server, which runs any reward's frozen models: in this process, or as a pool of Ray actors."""
