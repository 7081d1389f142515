"""Exports of the audit log: fetching the records, the file formats, and verification."""
