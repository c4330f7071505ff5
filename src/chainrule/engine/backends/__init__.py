"""Faster ways to run a step than calling it, and the check that each must pass first.

Every private torch call of chainrule's is in this package. Whatever a release of torch does to one, training
goes on through public operations: `check.verified` falls back on the eager step, and a stock module whose
hashed noise fails trains run by run.
"""
