//! The messages of a mesh: its settings in snapshots, requests to the key server, and frames between peers.
//!
//! The *key server* is the stream's authority. docs/mesh.md explains the design.

mod contact;
mod facts;
mod keys;
mod peers;
mod report;
mod signed;

pub use contact::{Contact, PeerNonce, peer_id, publisher_nonce};
pub use facts::{Entitlement, Epoch, GRACE, Generation, KeyTerm, MeshInfo, MeshSettings, Strategy};
pub use keys::{
    Directory, Entry, IssuedKeys, IssuedTicket, KeyRefusal, KeyRequest, KeyServerReply, KeyServerRequest,
    VirtualPeerKeys, WantedKeys,
};
pub use peers::{Announcement, FeedRequest, Frame, JoinVerdict, Ledger, MAX_GREETING_BYTES, Message, RouteKey};
pub use report::{Counters, PeerReport, VirtualPeerReport};
pub use signed::{
    JoinPermission, Pass, PeerClaim, PublishPermission, Rejection, Signable, Signed, Ticket, Token, mark,
};
