//! The `sealbus` command and the client library, on real processes and loopback sockets.
//!
//! Tests that read real data are ignored by default. They take its folder from `SEALBUS_TEST_DATA`. So are those that
//! run other programs, and the one that makes network namespaces, which needs root.

mod audit;
mod backups;
mod bad_input;
mod brokers;
mod bulk;
mod carrier_servers;
mod carriers;
mod concentrators;
mod crashes;
mod defaults;
mod discards;
mod doctor;
mod enrolment;
mod evidence;
mod features;
mod frozen;
mod grants;
mod harness;
mod hierarchy;
mod inputs;
mod jetstream;
mod leases;
mod library;
mod limits;
mod mesh;
mod modules;
mod monitoring;
mod namespaces;
mod network;
mod newcomer;
mod outages;
mod pads;
mod peers;
mod phasors;
mod pipes;
mod pmu;
mod policy_file;
mod postgres;
mod rates;
mod real_data;
mod rogue;
mod roots;
mod secrecy;
mod sharing;
mod soak;
mod speed;
mod stacks;
mod stolen_link_key;
mod topics;
mod tshark;
mod upkeep;
mod walkthroughs;
