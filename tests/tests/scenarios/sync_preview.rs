//! What a sync would change, shown before it does.
