"""The web console. `make console` builds `static/` from the repository's `console/` directory."""
