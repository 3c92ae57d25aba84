"""The machines that a deployment may run on: this one, what-ifs, snapshots and the nodes of Kubernetes."""
