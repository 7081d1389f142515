"""A chaos test: sends claims through a network while killing its processes, then audits tasks and side effects."""
