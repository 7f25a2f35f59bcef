//! The authority: a handle through which any command in its home changes the domain, and the server that tells nodes
//! of those changes.

mod audit_log;
mod backup;
mod cutoff_scans;
mod effect;
mod event_loop;
mod evidence;
mod handle;
mod joins;
mod link;
mod link_modules;
mod link_queue;
mod logging;
mod migration;
mod operator;
mod own_presence;
mod pad_switch;
mod policy_posts;
mod presence;
mod presence_queue;
mod requests;
mod rollback;
mod serve;
#[cfg(test)]
mod tests;
mod traffic;
mod uplink;

pub use audit_log::AuditLog;
pub use handle::{APPROVAL_KEY, Authority, Committed};
pub use requests::{Answers, Replies, RequestHandler, Requester, send_request, send_request_on};
pub use serve::{ServeOptions, Server};
pub use traffic::TrafficLog;
