//! Driver packages: INF files, catalogs and signatures.
//!
//! `cargo xtask package` writes packages with this crate, and the simulator verifies and installs
//! them with it. Neither needs another program to do so.

mod catalog;
mod certificate;
mod error;
mod file;
mod image;
pub mod inf;
mod package;
pub mod rules;
mod signature;
mod wdk;

pub use certificate::{Certificate, Signer};
pub use error::Error;
pub use image::sign_image;
pub use package::{CERTIFICATE_FILE, Package};
pub use wdk::WdkTools;
