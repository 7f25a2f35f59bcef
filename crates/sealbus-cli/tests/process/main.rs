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
mod newcomer;
mod real_data;
mod secrecy;
mod upkeep;
