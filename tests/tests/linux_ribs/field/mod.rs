//! Failures that users of winOFED and Linux have reported, with Linux as the peer.
//!
//! The cases that share a guest are each a function of their own. H5 is with the tests of `rdma_cm`,
//! I2 and I3 are with the services, and I6 is with the partitions.

mod busy;
mod crossing;
mod failover;
mod groups;
mod peers;
mod queries;
