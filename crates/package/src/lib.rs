//! Driver packages: INF files, catalogs and signatures.
