//! An MQTT client at QoS 1 with a clean session: version 5, or 3.1.1 where the broker has no other. `no_mqtt.rs` has
//! the same interface.
//!
//! Packets are encoded by `rmqtt-codec`, as in the gateway. The session logic is here because the client libraries do
//! not give what a carrier needs:
//!
//! - In `rumqttc` 0.25, a publish returns once it is queued, with no handle to its acknowledgement or its reason code.
//!   A batch counts as acknowledged only when the broker has accepted that very message.
//! - Its fork `rumqttc-next` 0.34 has such handles. But in both, the version 5 event loop waits for each write with no
//!   time limit, and neither reads nor runs its keep-alive meanwhile, so a broker that stops reading hangs it. Every
//!   wait here must be bounded.
//! - A watchdog around the fork could bound that wait. But the fork has one client crate for each version of MQTT, with
//!   separate types and codecs, so the fallback to 3.1.1 would need two adapters that replace little of this code.

mod client;
mod connect;

pub(crate) use client::open_client;
