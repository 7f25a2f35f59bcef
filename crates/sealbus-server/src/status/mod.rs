//! Facts about a domain that the command line, the console and metrics all show, with their form in JSON.

mod logs;
mod network;
mod nodes;
mod partners;

pub use logs::{DiskStatus, LogStatus, disks, logs};
pub use network::{LinkStatus, RouteStatus, links, milliseconds, need_json, relays_of, routes};
pub use nodes::{alarms_json, stream_name};
pub use partners::{PartnerStatus, limits_json, partners};
