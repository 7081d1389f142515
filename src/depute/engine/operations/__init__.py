"""The journaled operations behind `Runtime`. Each depends only on `ExecutionContext`."""
