"""The hub's logic: a state machine with no socket, process, timer or clock. See hub.py."""
