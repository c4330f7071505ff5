"""Faster ways to run a step than calling it, and the check that each must pass first.

Every private torch call of chainrule's is in this package. Each is made inside `check.verified`, so
whatever a release of torch does to one, training goes on through the public operations of the eager step.
"""
