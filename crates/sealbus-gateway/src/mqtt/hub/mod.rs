//! The hub: the state machine of the MQTT server, with no socket, file or clock.
//!
//! Messages from clients leave by the uplink, and every message for clients comes from the stream, the gateway's own
//! included. All gateways of a stream therefore apply the same grants, and none shows what Sealbus did not take.
//!
//! The methods of [`Hub`] are in layers, each of which calls only those below it: this file; `saved`; `connect`,
//! `publish`, `subscribe` and `narrowing`; `deliver`; `uplink_queue`; `state`.

mod bridge;
mod connect;
mod coverage;
mod deliver;
mod ids;
mod link;
mod narrowing;
mod outbox;
mod outgoing;
mod publish;
mod retained;
mod routes;
mod saved;
mod session;
mod state;
mod subscribe;
#[cfg(test)]
mod tests;
mod uplink_queue;

use std::time::Duration;

use bytes::BytesMut;
pub(super) use connect::ConnectRequest;
pub(super) use coverage::Coverage;
pub(super) use ids::LinkId;
pub(super) use outgoing::{AckTarget, UplinkMessage};
use rmqtt_codec::v5::{DisconnectReasonCode as DisconnectReason, Packet};
use sealbus_model::Time;
pub(super) use state::Hub;

/// How often expired messages are looked for in queues that no one is reading.
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

impl Hub {
    /// Acts on a client's packet. Packets from a link that has been closed are ignored.
    pub(super) fn handle_packet(&mut self, link: LinkId, packet: Packet, now: Time) {
        let Some(session) = self.links.get(&link).and_then(|link| link.session) else { return };
        let outcome = match packet {
            Packet::Publish(publish) => self.handle_publish(link, session, *publish, now),
            Packet::PublishRelease(release) => self.handle_release(link, session, release.packet_id),
            Packet::PublishAck(_) | Packet::PublishReceived(_) | Packet::PublishComplete(_) => {
                self.handle_ack(link, session, &packet)
            }
            Packet::Subscribe(subscribe) => self.handle_subscribe(link, session, subscribe, now),
            Packet::Unsubscribe(unsubscribe) => self.handle_unsubscribe(link, session, &unsubscribe),
            Packet::PingRequest => self.send(link, Packet::PingResponse),
            Packet::Disconnect(disconnect) => self.handle_disconnect(link, session, &disconnect, now),
            _ => Err(DisconnectReason::ProtocolError),
        };
        if let Err(reason) = outcome {
            self.close(link, Some(reason), now);
        }
    }

    /// Appends what the link should send next. Returns false if the link is closed, so that nothing more will follow.
    pub(super) fn poll_send(&mut self, id: LinkId, out: &mut BytesMut, now: Time) -> bool {
        let Some(link) = self.links.get_mut(&id) else { return false };
        link.take_replies(out);
        let Some(session) = link.session else { return false };
        if !self.is_settling {
            self.send_queued(id, session, out, now);
        }
        true
    }

    /// Expires sessions and messages, and publishes wills that are due. Call it a few times a second.
    pub(super) fn handle_tick(&mut self, now: Time) {
        let due = self.sessions.iter().filter(|(_, session)| session.is_will_due(now) || session.has_expired(now));
        for id in due.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.expire_session(id, now);
        }
        if now.distance(self.swept_at) >= SWEEP_INTERVAL {
            self.swept_at = now;
            self.retained.sweep(now);
            for session in self.sessions.values_mut() {
                self.queued_bytes -= session.outbox.discard(|message| message.has_expired(now));
            }
        }
    }

    /// Starts no further exchange with a client, so that those under way can end before a shutdown. Each that is cut
    /// short makes a message come twice. Returns whether all have ended.
    pub(super) fn settle(&mut self) -> bool {
        self.is_settling = true;
        let mut connected = self.links.values().filter_map(|link| self.sessions.get(&link.session?));
        self.unconfirmed == 0 && connected.all(|session| !session.is_persistent() || !session.outbox.has_in_flight())
    }

    /// Closes every link, and takes no more.
    pub(super) fn shut_down(&mut self, reason: DisconnectReason, now: Time) {
        self.is_closing = true;
        for link in self.links.keys().copied().collect::<Vec<_>>() {
            self.close(link, Some(reason), now);
        }
        self.has_uplink_work.notify_one();
    }
}
