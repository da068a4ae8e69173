"""doctor and test: probes that gather facts on the hosts, and checks that judge those facts."""
