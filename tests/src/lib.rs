//! Tests that run the signed packages in the simulator.
