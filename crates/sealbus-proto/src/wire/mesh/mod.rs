//! The mesh: what its members are told in snapshots, what they ask of the key server, and what they send each other.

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
