"""Many concurrent requests over one WebSocket, or over no socket within a process."""
