"""Is it right? Run a plan on seeded data, and compare it with the reference in f64."""
