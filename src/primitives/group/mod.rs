//! Aggregation: the scalar reduction and the hash map.
