//! Publish/subscribe between organisations, over infrastructure that cannot read or forge the data.
//!
//! A [`Client`] is one member of a domain, and lives in a home folder that `sealbus join` (or [`Client::join`]) made.
//! It needs a Tokio runtime with I/O and time enabled.
//!
//! ```no_run
//! use sealbus::{Client, Delivery, Event, SubscribeOptions};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::open("/var/lib/sealbus").await?;
//!
//! let hot = SubscribeOptions::default().filter("celsius > 30".parse()?);
//! let mut subscription = client.subscribe("weather", hot).await?;
//!
//! let publisher = client.publisher("weather").await?;
//! publisher.publish(Event::json(r#"{"celsius": 31.5}"#)?).await?;
//! publisher.finish().await?;
//!
//! while let Some(delivery) = subscription.recv().await? {
//!     match delivery {
//!         Delivery::Event(received) => println!("{:?}", received.event.content()),
//!         Delivery::Notice(notice) => eprintln!("{notice}"),
//!     }
//! }
//! # Ok(())
//! # }
//! ```
//!
//! Publishers and subscriptions reconnect by themselves, and resume without loss or repeats. They log that through
//! `tracing`, and never log keys or event content. [`ClientOptions`] has their timeouts and buffers, and [`json`]
//! converts between events and Rust values.
//!
//! # Features
//!
//! All are on by default. A stream that needs one that is off gives [`Error::FeatureDisabled`], and other streams work.
//!
//! | Feature | Needed for |
//! |---|---|
//! | `wasm` | Added modules, in a stream's stack or on the member's link to its authority |
//! | `mesh` | Streams in mesh mode |
//! | `nats` | Streams that NATS carries |
//! | `mqtt` | Streams that an MQTT broker carries |

#![warn(missing_docs, missing_debug_implementations)]

mod client;
mod error;
mod features;
mod handle;
pub mod json;
#[cfg(feature = "mesh")]
mod mesh;
mod options;
mod publisher;
mod subscription;
mod transport;

pub use client::Client;
#[doc(hidden)]
pub use error::describe_unserved;
pub use error::{Detail, Error};
pub use features::Feature;
pub use options::ClientOptions;
pub use publisher::{PublishSummary, Publisher, ViewSummary};
pub use sealbus_model::{
    ContentType, Event, EventError, Filter, FilterError, IdError, Rate, RateError, RunId, Share, ShareError, Time,
    TimeError,
};
pub use sealbus_proto::subscribe::{Delivery, Fault, Notice, Received};
pub use subscription::{StartAt, SubscribeOptions, Subscription};

/// The manual's page on this crate, whose examples are compiled as doctests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;
