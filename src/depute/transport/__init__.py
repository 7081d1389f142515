"""Sends A2A operations over HTTP and gRPC: bindings, card discovery, load balancing and the SSRF policy."""
