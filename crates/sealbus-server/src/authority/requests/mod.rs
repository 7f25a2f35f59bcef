//! Requests to a running server, through a socket in its home or over an operator's management link. They let a
//! command use the state that the server has already loaded.
//!
//! A connection carries one request, in frames whose content is the business of the [`RequestHandler`]:
//!
//! 1. The server sends an empty frame once it has room for a request. If it has none, it closes the connection.
//! 2. The client sends its request. Until then nothing has begun, so it is free to open the database instead.
//! 3. The server sends replies, and an empty frame each second to show that it is alive. The client answers those
//!    replies that ask for something.
//!
//! Every connection to the socket also makes the server look at its store, which is how it hears of another
//! process's commit.

mod client;
mod limits;
mod listener;
mod requester;
#[cfg(test)]
mod tests;
mod turns;

pub(super) use client::nudge;
pub use client::{Answers, Replies, send_request, send_request_on};
pub(super) use listener::RequestListener;
pub use requester::{RequestHandler, Requester};
pub(super) use turns::Requests;
