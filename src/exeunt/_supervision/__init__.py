"""The supervisors and the pool: actors that carry out `_rules.restart`.

The actors only check and delegate. Their state is a `Children`, either `ordered` or `unordered`,
which has a `Child` record for each child.
"""
