//! The arguments for streams in mesh mode.

use std::time::Duration;

use clap::{Args, ValueEnum};
use sealbus::Client;
use sealbus_authority::MeshOptions;
use sealbus_model::mesh::Attribute;
use sealbus_model::parse_duration;
use sealbus_proto::wire::mesh;

use super::Mode;
use crate::values;

#[derive(Args)]
pub(crate) struct Meshing {
    /// What grants can test and peers route on: location (a string), code=prefix:4, host=suffix:8, temp=-20..44/4 (a
    /// number from -20 to below 44, in cells 4 wide) or bed=int:0..500/1 (a whole number). May be repeated
    #[arg(long, value_name = "SPEC")]
    index: Vec<Attribute>,
    /// How long a set of keys lasts. Without the authority, the mesh runs for one to two of these [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    epoch: Option<Duration>,
    /// How peers choose what to send on [default: flooding]
    #[arg(long, value_enum)]
    routing: Option<Strategy>,
    /// How many levels of each attribute peers route on, and so can learn; 1 to 8 [default: 4]
    #[arg(long, value_name = "N")]
    routing_depth: Option<u8>,
    /// Make a new capsule after this many events of a cell. 1 hides which events share a cell, and is very slow; 0 for
    /// no limit [default: 0]
    #[arg(long, value_name = "N")]
    events_per_capsule: Option<u64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Strategy {
    /// A peer sends all its children what matches its own credential, and learns little of theirs
    Flooding,
    /// A peer sends each child only what it needs, and learns one part of that child's range
    MultiCredential,
}

#[derive(Args)]
pub(crate) struct PeerPort {
    /// Where to listen for other peers [default: 127.0.0.1:0, a free port that only this machine can reach]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    listen: Option<String>,
    /// The address that they are told to dial; port 0 stands for the one listened on [default: the one listened on]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    advertise: Option<String>,
}

impl Meshing {
    pub(crate) fn into_options(self, mode: Option<Mode>) -> MeshOptions {
        MeshOptions {
            is_mesh: mode.map(|mode| mode == Mode::Mesh),
            index: Some(self.index).filter(|index| !index.is_empty()),
            depth: self.routing_depth,
            epoch: self.epoch,
            strategy: self.routing.map(|strategy| match strategy {
                Strategy::Flooding => mesh::Strategy::Flooding,
                Strategy::MultiCredential => mesh::Strategy::MultiCredential,
            }),
            events_per_capsule: self.events_per_capsule,
        }
    }
}

impl PeerPort {
    pub(crate) fn apply_to(&self, client: Client) -> Client {
        self.advertise.iter().fold(self.listen.iter().fold(client, Client::listen), Client::advertise)
    }
}
