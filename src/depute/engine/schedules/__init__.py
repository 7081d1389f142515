"""Starts a task for each tick of the schedules of an agent."""
