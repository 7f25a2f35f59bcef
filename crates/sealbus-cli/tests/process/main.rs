//! The `sealbus` command and the client library, on real processes and loopback sockets.
//!
//! Tests that read real data are ignored by default. They take its folder from `SEALBUS_TEST_DATA`.

mod bad_input;
mod crashes;
mod enrolment;
mod grants;
mod harness;
mod leases;
mod library;
mod modules;
mod newcomer;
mod pads;
mod real_data;
mod roots;
mod secrecy;
mod stacks;
mod stolen_link_key;
mod upkeep;
