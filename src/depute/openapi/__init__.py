"""A REST service as an agent: each operation of its OpenAPI document is a skill.

`loading` turns a document into a `ServiceDescription`, which is small enough to store, and `skill` executes that
description. `Agent.from_openapi` and the broker's proxy use both.
"""
