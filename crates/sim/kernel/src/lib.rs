//! A simulated Windows kernel that runs signed driver packages.
