//! Prints measurements.

use std::io::{Write, stdout};

use anyhow::Result;
use sirtaki::Topology;

use crate::measure::Measurement;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    /// The case and its microseconds, as the peers' benchmarks print them
    Tsv,
    /// One array, on one line
    Json,
}

pub struct Report {
    format: Format,
    measurements: Vec<Measurement>,
}

impl Report {
    pub fn start(format: Format, Topology { size, hosts, .. }: Topology) -> Result<Self> {
        if format == Format::Table {
            writeln!(stdout(), "ranks: {size}, hosts: {hosts}")?;
            writeln!(stdout(), "{:>12} {:>12} {:>12} {:>12}", "bytes", "time (us)", "algbw (GB/s)", "busbw (GB/s)")?;
        }
        Ok(Self { format, measurements: Vec::new() })
    }

    pub fn add(&mut self, measurement: Measurement) -> Result<()> {
        let Measurement { case, bytes, microseconds, algorithm_bandwidth, bus_bandwidth, .. } = &measurement;
        match self.format {
            Format::Table => {
                writeln!(stdout(), "{bytes:12} {microseconds:12.2} {algorithm_bandwidth:12.2} {bus_bandwidth:12.2}")?
            }
            Format::Tsv => writeln!(stdout(), "{case}\t{microseconds:.2}")?,
            Format::Json => self.measurements.push(measurement),
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        if self.format == Format::Json {
            writeln!(stdout(), "{}", serde_json::to_string(&self.measurements)?)?;
        }
        Ok(())
    }
}
