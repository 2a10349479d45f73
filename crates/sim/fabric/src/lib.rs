//! A simulated InfiniBand fabric.
