//! Text from events and hosts never becomes shell code, or a path outside its folder.
