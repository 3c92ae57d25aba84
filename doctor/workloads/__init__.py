"""Readers that turn what people write into workloads. They run nothing, and know no engine."""
