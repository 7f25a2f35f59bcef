//! The messages of a mesh: its settings in snapshots, requests to the key server, and frames between peers.
//!
//! The *key server* is the stream's authority. docs/mesh.md explains the design.

mod contact;
mod facts;
mod keys;
mod peers;
mod report;
mod signed;

pub use contact::{Contact, Nonce, peer_id, publisher_nonce};
pub use facts::{Entitlement, Epoch, GRACE, Generation, MeshFacts, MeshSettings, Strategy, Term};
pub use keys::{Answer, Directory, Issue, IssuedTicket, KeyRefusal, KeyRequest, Question, Tree, VirtualPeerKeys, Wish};
pub use peers::{Announcement, Frame, Ledger, MAX_GREETING_BYTES, Message, Sieve, Verdict, Want};
pub use report::{Counters, PeerReport, VirtualPeerReport};
pub use signed::{Application, Claim, Licence, Pass, Rejection, Signed, Statement, Ticket, Token, mark};
