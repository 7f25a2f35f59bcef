//! The arguments that commands of several groups have.

use clap::Args;

use crate::values;

/// Where an authority listens unless it is told otherwise.
pub(crate) const DEFAULT_LISTEN: &str = "127.0.0.1:7420";

/// The `--json` flag.
#[derive(Args)]
pub(crate) struct Json {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

/// The `--discard` flag.
#[derive(Args, Clone, Copy, Default)]
pub(crate) struct Discard {
    /// Go ahead even if stored events are deleted, or can no longer be read
    #[arg(long)]
    pub(crate) discard: bool,
}

/// The `--metrics` flag.
#[derive(Args)]
pub(crate) struct Monitoring {
    /// Serve /metrics for Prometheus, /healthz and /readyz, over HTTP and with no password
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    pub(crate) metrics: Option<String>,
}
