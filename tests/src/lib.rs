//! Simulator, cluster harness, checkers and scenarios.
