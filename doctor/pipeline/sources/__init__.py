"""Each way of asking, as a list of deployments: a command, deploy files, a cluster or a stored report."""
