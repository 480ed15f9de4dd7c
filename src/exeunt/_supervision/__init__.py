"""The supervisors and the pool: actors that carry out `_rules.restart`."""
