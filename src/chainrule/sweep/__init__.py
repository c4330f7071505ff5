"""From a command's overrides to finished runs: app, search and composer, then sweep → plan → execute."""
