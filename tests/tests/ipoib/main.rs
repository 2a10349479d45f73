//! The IPoIB adapter of the signed packages, between two machines.

mod link;
mod oids;
mod rig;
mod traffic;
