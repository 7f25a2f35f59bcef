//! The flags that both programs take. The doc comment of a flag or a value is its text in `--help`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use sealbus_net::socket;

/// The flags of every command.
#[derive(Args)]
pub struct GlobalFlags {
    /// This node's folder [default: ~/.sealbus]
    #[arg(long, global = true, env = "SEALBUS_HOME", value_name = "DIR", display_order = 100)]
    home: Option<PathBuf>,
    /// Log connections as they fail and end
    #[arg(short, long, global = true, display_order = 101)]
    pub(crate) verbose: bool,
    /// How logs are written, on standard error
    #[arg(long, global = true, env = "SEALBUS_LOG_FORMAT", value_enum, default_value_t = LogFormat::Text)]
    #[arg(value_name = "text|json", hide_possible_values = true, display_order = 102)]
    pub(crate) log_format: LogFormat,
}

/// A value of `--log-format`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    /// One object on each line
    Json,
}

/// The flags that say where a server listens, and where others dial it.
#[derive(Args)]
pub struct Addresses {
    /// Where to listen. It is remembered [default: 127.0.0.1:7420, or 127.0.0.1:7421 for a relay or a broker]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub listen: Option<String>,
    /// The address that other nodes are told to dial. It is remembered [default: the one listened on]
    #[arg(long, value_name = "ADDR", value_parser = advertised_address)]
    pub advertise: Option<String>,
}

impl GlobalFlags {
    /// The node's folder. `None` if none is named, and the user has no home folder.
    pub fn home(&self) -> Option<PathBuf> {
        self.home.clone().or_else(|| Some(std::env::home_dir()?.join(".sealbus")))
    }
}

/// Parses an address to listen on or to dial.
pub fn address(text: &str) -> Result<String, &'static str> {
    socket::split_address(text)
        .map(|_| text.to_owned())
        .ok_or("write it as HOST:PORT, such as 127.0.0.1:7420 or [::1]:7420")
}

/// Parses an address that others are to dial.
pub fn advertised_address(text: &str) -> Result<String, &'static str> {
    let has_port = socket::split_address(text).is_none_or(|(_, port)| port != 0);
    if has_port { address(text) } else { Err("others cannot dial port 0") }
}
