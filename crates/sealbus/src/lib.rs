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
//! `tracing`, and never log keys or event content.

#![warn(missing_docs, missing_debug_implementations)]

mod client;
mod error;
mod mesh;
mod publisher;
mod subscription;
mod transport;

pub use client::Client;
pub use error::Error;
pub use publisher::{PublishSummary, Publisher, ViewSummary};
pub use sealbus_model::{
    ContentType, Event, EventError, Filter, FilterError, IdError, Rate, RateError, RunId, Share, ShareError, Time,
    TimeError,
};
pub use sealbus_proto::subscribe::{Delivery, Fault, Notice, Received};
pub use subscription::{StartAt, SubscribeOptions, Subscription};
