//! A register-level model of the mem-free InfiniHost III.
