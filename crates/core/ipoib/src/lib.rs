//! IP over InfiniBand (RFC 4391) behind an Ethernet face.

#![cfg_attr(not(test), no_std)]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]
