"""Runs an agent's tasks durably. `service.TaskService` is the entry point. No module imports a web framework."""
