"""Runs a context's calls. It knows edges by their roles, and no kind of edge by name.

A call goes from `calls` through `inputs` to `passes`. All three work on `state`.
"""
