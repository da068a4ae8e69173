"""From a launch's arguments to the plan that the hub is given."""
