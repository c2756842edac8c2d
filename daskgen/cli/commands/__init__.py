"""The commands: one module for each analysis package, found automatically.

`daskgen --help` imports them all, so each imports its analysis inside the command function.
"""
