"""Authentication: token issuance and verification, key rotation, revocation, and OpenID Connect."""
