//! The single-pass scan, and what is built on it.
