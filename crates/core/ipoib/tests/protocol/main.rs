//! The protocol, on the host.

#![cfg(test)]

mod arp;
mod connections;
mod dhcp;
mod discovery;
mod fragments;
mod groups;
mod link;
mod neighbours;
mod plain;
mod rig;
