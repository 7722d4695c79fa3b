"""Device-specific code. No other package branches on the device type or uses torch's private API.

A CPU is fastest on chunks that fit in its cache, one for each core. A GPU is fastest on few, large
kernel launches, and is idle whenever the host waits for a result.
"""
