//! What the libraries log, on standard error.

use tracing::Level;

pub(crate) fn start(verbose: bool, is_server: bool) {
    let level = if verbose { Level::DEBUG } else { Level::INFO };
    let format = tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level).with_target(false);
    // Its report of a failed write would panic on the same closed stream.
    let format = format.log_internal_errors(false);
    if is_server { format.init() } else { format.without_time().init() }
}
