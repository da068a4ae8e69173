"""Making the ranks' losses give the gradient that one process would get."""
