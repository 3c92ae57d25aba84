"""Runs in the user's own Ray: a driver that joins the cluster, and a worker on each node."""
