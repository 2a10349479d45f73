//! Driver packages: INF files, catalogs and signatures.

mod error;
pub mod inf;

pub use error::Error;
