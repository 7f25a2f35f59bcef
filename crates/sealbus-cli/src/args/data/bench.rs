//! The arguments of `bench`.

use std::time::Duration;

use clap::Args;

use crate::args::common::Json;
use crate::values;

/// The arguments of `bench`.
#[derive(Args)]
pub(crate) struct Bench {
    /// A stream whose name begins with `bench`, on which this member may publish and read everything
    #[arg(default_value = "bench")]
    pub(crate) stream: String,
    /// The size of each event, from 16 bytes to 1MiB
    #[arg(long, default_value = "200", value_parser = values::size)]
    pub(crate) size: u64,
    /// Events a second while latency is measured, up to 100000
    #[arg(long, default_value_t = 1000, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub(crate) rate: u32,
    /// How long each of the two measurements lasts, from 1s to 1m
    #[arg(long, default_value = "3s", value_name = "TIME", value_parser = values::at_least::<1>)]
    pub(crate) time: Duration,
    #[command(flatten)]
    pub(crate) json: Json,
}
