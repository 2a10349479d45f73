//! The IPoIB adapter of the signed packages, between two machines.

mod connected;
mod costs;
mod field;
mod link;
mod multicast;
mod oids;
mod power;
mod rig;
mod settings;
mod traffic;
mod wire;
