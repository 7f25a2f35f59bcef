//! What stands in for `nats/` when the `nats` feature is off. Every attempt to connect fails.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use sealbus_crypto::batch::Batch;
use sealbus_model::{NodeId, Time, ViewId};
use sealbus_net::OwnedTask;
use sealbus_proto::carrier::{CarrierMessage, Topic};
use sealbus_proto::wire::data::{RelayFrame, Signal, SubscribeRequest};
use sealbus_proto::wire::snapshot::Retention;
use tokio::sync::watch;

use crate::context::StreamContext;
use crate::inbox::{Inbox, PubSubClient};
use crate::log_changes::{ChangedLimit, LogChanges};

/// A log in JetStream, of which there can be none.
pub(crate) enum Log {}

/// A reader of such a log.
pub(crate) enum LogReader {}

impl Log {
    pub(crate) async fn open(_: &StreamContext) -> io::Result<Self> {
        disabled()
    }

    pub(crate) async fn append(&self, _: CarrierMessage) -> io::Result<()> {
        match *self {}
    }

    pub(crate) async fn post_policies(&self, _: &StreamContext, _: Vec<CarrierMessage>) -> io::Result<()> {
        match *self {}
    }

    pub(crate) async fn follow_policy(
        &self,
        _: &StreamContext,
        _: NodeId,
        _: watch::Sender<Option<Bytes>>,
    ) -> io::Result<(Option<Bytes>, OwnedTask)> {
        match *self {}
    }
}

impl LogReader {
    pub(crate) async fn open(_: &StreamContext, _: ViewId, _: &SubscribeRequest) -> io::Result<(Signal, Self)> {
        disabled()
    }

    pub(crate) async fn receive(&mut self) -> io::Result<RelayFrame> {
        match *self {}
    }
}

pub(crate) async fn open_client(_: &StreamContext, _: Arc<Inbox>) -> io::Result<Box<dyn PubSubClient>> {
    disabled()
}

pub(crate) async fn scan(_: &StreamContext, _: Topic, _: impl FnMut(ViewId, Batch, Time)) -> io::Result<()> {
    disabled()
}

pub(crate) async fn may_change_log(_: &StreamContext) -> io::Result<bool> {
    disabled()
}

pub(crate) async fn delete_log(_: &StreamContext) -> io::Result<()> {
    disabled()
}

pub(crate) async fn provision_log(
    _: &StreamContext,
    _: &StreamContext,
    _: &Retention,
    _: &mut LogChanges,
) -> io::Result<()> {
    disabled()
}

pub(crate) async fn restore_limits(_: &StreamContext, _: &[ChangedLimit], _: Option<&Retention>) -> io::Result<()> {
    disabled()
}

pub(crate) async fn limit_log(_: &StreamContext, _: &Retention) -> io::Result<()> {
    disabled()
}

fn disabled<T>() -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "this program was built without the `nats` feature"))
}
