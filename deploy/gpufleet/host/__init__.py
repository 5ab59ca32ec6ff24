"""The code that runs on hosts: Python 3.9, the standard library, and relative imports only."""
