//! Showing a page on the user's desktop.

use std::process::{Command, Stdio};

/// Opens `url` in a browser if there is a desktop. A failure is ignored, so the caller should print the URL too.
pub fn open_in_browser(url: &str) {
    if ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some()) {
        let _ = Command::new("xdg-open").arg(url).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    }
}
