//! Runs the ribs driver packages on simulated machines and a simulated fabric.
