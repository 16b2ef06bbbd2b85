"""Model organisms: real models that are trained to have a property, or to lack it.

They show whether a study finds what it looks for. No study imports this package, and none of its
words, templates or questions is a study's.
"""
