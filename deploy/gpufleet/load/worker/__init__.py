"""The process that sends the load and times the replies.

It needs only the standard library of Python 3.10 and imports nothing from the rest of gpufleet, so
the same files run in an engine's image.
"""
