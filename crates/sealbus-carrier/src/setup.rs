//! What an administrator's command does on a carrier, before any member is told of it.

use std::io;

use futures_util::future::BoxFuture;
use sealbus_crypto::{Entropy, SystemEntropy};
use sealbus_model::{FixedBytes, NodeId, RunId, ViewId};
use sealbus_proto::carrier::Topic;
use sealbus_proto::wire::snapshot::Retention;

use crate::bus::Bus;
use crate::health::failure;
use crate::inbox::CarrierInfo;
use crate::log_changes::LogChanges;
use crate::nats;
use crate::session::CarrierSession;

/// The connections that the smallest use of a stream has: a publisher's, a subscriber's two, and the authority's.
const LEAST_CONNECTIONS: usize = 4;

/// Checks that messages pass, and returns what the carrier says of itself.
pub fn survey(session: &CarrierSession) -> BoxFuture<'_, io::Result<CarrierInfo>> {
    // NATS states an account's limits only after the login. They have come once a message has gone there and back.
    Box::pin(async move { Ok(Bus::open(&session.context, &[]).await?.info()) })
}

/// Checks that a message of the full size passes, since a carrier may drop large ones within the limit that it states.
pub fn check_limit(session: &CarrierSession) -> BoxFuture<'_, io::Result<()>> {
    Box::pin(async move {
        Bus::open(&session.context, &[]).await?.echo(session.context.via.carrier.max_batch_bytes()).await
    })
}

/// Checks that several connections can share the credentials, and may use the topics that members do.
pub fn check_connections(CarrierSession { context }: &CarrierSession) -> BoxFuture<'_, io::Result<()>> {
    Box::pin(async move {
        let id = SystemEntropy.id();
        let (node, view) = (Some(NodeId::from_bytes(id)), Some(ViewId::FULL));
        let (policy, answers) = (Topic::Policy(node), Topic::Answers(FixedBytes(id)));
        let first = match context.via.has_log {
            true => Bus::open(context, &[policy]).await?,
            false => {
                let live = Topic::Batches { view, signer: None, run: None };
                let bus = Bus::open(context, &[policy, live, Topic::ResendRequests, answers]).await?;
                // Nobody reads this view, and a publisher ignores a request that it cannot decode.
                let unread =
                    Topic::Batches { view: Some(ViewId(u32::MAX)), signer: node, run: Some(RunId::from_bytes(id)) };
                let pack = |topic| context.wrapping.pack(topic, &[vec![0].into()]);
                bus.publish([unread, Topic::ResendRequests, answers].into_iter().flat_map(pack).flatten().collect())
                    .await?;
                bus
            }
        };
        let crowded = |error| failure(format!("it does not allow {LEAST_CONNECTIONS} connections at once: {error}"));
        let mut others = Vec::new();
        for _ in 1..LEAST_CONNECTIONS {
            others.push(Bus::open(context, &[]).await.map_err(crowded)?);
        }
        first.echo(0).await.map_err(crowded)
    })
}

/// Whether these credentials may shrink, purge or delete the stream's log in JetStream.
pub fn may_change_log(session: &CarrierSession) -> BoxFuture<'_, io::Result<bool>> {
    Box::pin(async move { Ok(session.context.via.has_log && nats::may_change_log(&session.context).await?) })
}

/// Makes the stream's log in JetStream, if it has one, and checks that `member` can write and read it. A log that
/// exists only has limits raised, and [`limit_log`] lowers them. `changes` is filled in even if this fails.
pub fn provision<'a>(
    setup: &'a CarrierSession,
    member: &'a CarrierSession,
    retention: &'a Retention,
    changes: &'a mut LogChanges,
) -> BoxFuture<'a, io::Result<()>> {
    Box::pin(async move {
        match setup.context.via.has_log {
            true => nats::provision_log(&setup.context, &member.context, retention, changes).await,
            false => Ok(()),
        }
    })
}

/// Puts back the limits that [`provision`] raised, but not below `least`.
pub fn restore_limits<'a>(
    setup: &'a CarrierSession,
    changes: &'a LogChanges,
    least: Option<&'a Retention>,
) -> BoxFuture<'a, io::Result<()>> {
    Box::pin(async move {
        if changes.limits.is_empty() {
            Ok(())
        } else {
            nats::restore_limits(&setup.context, &changes.limits, least).await
        }
    })
}

/// Gives the stream's log in JetStream exactly these limits, if it has one.
pub fn limit_log<'a>(setup: &'a CarrierSession, retention: &'a Retention) -> BoxFuture<'a, io::Result<()>> {
    Box::pin(async move {
        if setup.context.via.has_log { nats::limit_log(&setup.context, retention).await } else { Ok(()) }
    })
}

/// Deletes the stream's log from JetStream, if it has one.
pub fn delete_log(session: &CarrierSession) -> BoxFuture<'_, io::Result<()>> {
    Box::pin(async move { if session.context.via.has_log { nats::delete_log(&session.context).await } else { Ok(()) } })
}
