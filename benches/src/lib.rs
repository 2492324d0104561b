//! What Sirtaki's benchmarks share.

pub mod workload;
