"""`OnRay`: a worker in a Ray actor.

Ray has calls, not streams. So the host keeps one call waiting at the worker, as a long poll: its
argument carries frames down, and its result carries frames up.
"""
