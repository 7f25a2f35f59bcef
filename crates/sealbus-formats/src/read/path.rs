//! Paths to fields, as options name them.

use std::str::FromStr;

use sealbus_model::{Fields, Path};

/// The path in a JSON document at which the events are. Arrays on the way, and at the end, stand for their elements.
#[derive(Debug, Clone)]
pub struct EachPath(pub(super) Path);

impl FromStr for EachPath {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let path = path_of(text).filter(|_| !text.starts_with('.'));
        path.map(Self).ok_or("write one path, as names with dots between them, such as entry.resource")
    }
}

/// The name as a path, if it reads as exactly one.
pub(super) fn path_of(name: &str) -> Option<Path> {
    let fields = name.parse::<Fields>().ok().filter(|fields| !fields.has_special() && fields.paths().count() == 1)?;
    fields.paths().next().cloned()
}
