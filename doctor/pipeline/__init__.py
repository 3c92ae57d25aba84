"""The stages: request, observations, plan, checks, findings, report."""
