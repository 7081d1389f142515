"""A seeded simulation that interrupts generated skills at every commit, and checks replay equivalence."""
