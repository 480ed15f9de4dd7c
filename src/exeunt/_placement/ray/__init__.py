"""A node in a Ray actor.

Ray has calls, not streams. So the starting end keeps one call waiting at the node: its argument
carries frames down, and its result carries frames up.
"""
