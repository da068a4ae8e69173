"""A rank's set-up, identity, device and collectives, under any launcher."""
