//! How connections and sessions begin and end (5.0, 3.1, 3.2 and 3.14).

use std::sync::Arc;
use std::time::Duration;

use rmqtt_codec::v5::{
    Connect, ConnectAck, ConnectAckReason as RelayError, Disconnect, DisconnectReasonCode as Reason, LastWill, Packet,
};
use sealbus_model::{Parsed, Time};
use tokio::sync::Notify;

use super::link::{Link, MAX_TOPIC_ALIASES};
use super::publish::is_reserved;
use super::session::{Session, Will};
use super::{Hub, LinkId, SessionId};
use crate::mqtt::message::{Message, is_topic_name};
use crate::mqtt::users::{User, Users};
use crate::mqtt::wire::{MAX_PACKET_BYTES, Version};

const MAX_SESSIONS: usize = 65_536;
const MAX_CLIENT_ID_BYTES: usize = 256;
/// Without an end, sessions that were abandoned would fill the table for good.
const MAX_EXPIRY_SECONDS: u32 = 30 * 24 * 3600;

/// A client whose password was right.
pub(in crate::mqtt) struct Arrival {
    pub(in crate::mqtt) version: Version,
    pub(in crate::mqtt) connect: Box<Connect>,
    pub(in crate::mqtt) user: Arc<User>,
    /// Told when there is something to send.
    pub(in crate::mqtt) wake: Arc<Notify>,
}

impl Hub {
    pub(in crate::mqtt) fn connect(&mut self, arrival: Arrival, now: Time) -> Result<LinkId, RelayError> {
        let Arrival { version, mut connect, user, wake } = arrival;
        let will = connect.last_will.take().map(|will| self.check_will(will, &user, now)).transpose()?;
        match &*connect {
            // A will waits for no room, so clients that come and go could otherwise queue them without end.
            _ if self.is_closing || (will.is_some() && self.is_uplink_full()) => {
                return Err(RelayError::ServerUnavailable);
            }
            Connect { auth_method: Some(_), .. } => return Err(RelayError::BadAuthenticationMethod),
            Connect { auth_data: Some(_), .. } => return Err(RelayError::ProtocolError),
            _ if connect.client_id.len() > MAX_CLIENT_ID_BYTES => return Err(RelayError::ClientIdentifierNotValid),
            _ => {}
        }
        let link_id = self.new_id();
        let assigned = connect.client_id.is_empty().then(|| format!("auto{link_id:016x}"));
        let client_id = assigned.as_deref().unwrap_or(&connect.client_id);
        let resumed = self.take_over(&user.name, client_id, connect.clean_start, now);
        let id = resumed.map_or_else(|| self.begin_session(&user, client_id, now), Ok)?;

        let (asked, session) = (connect.session_expiry_interval_secs, self.session(id));
        (session.link, session.will, session.expiry) = (Some(link_id), will, expiry_of(asked));
        session.outbox.begin_connection();
        self.is_dirty |= self.sessions[&id].is_worth_saving() || resumed.is_some();
        let mut link = Link::new(id, version, &connect, wake, now);
        let _ = link.reply(Packet::from(ConnectAck {
            session_present: resumed.is_some(),
            assigned_client_id: assigned.map(Into::into),
            session_expiry_interval_secs: (asked > MAX_EXPIRY_SECONDS).then_some(MAX_EXPIRY_SECONDS),
            max_packet_size: Some(MAX_PACKET_BYTES as u32),
            topic_alias_max: MAX_TOPIC_ALIASES,
            ..Default::default()
        }));
        self.links.insert(link_id, link);
        Ok(link_id)
    }

    /// Parts a link from its session. Given a reason, it tells the client.
    pub(in crate::mqtt) fn close(&mut self, link: LinkId, reason: Option<Reason>, now: Time) {
        if let Some(id) = self.detach(link, reason, now) {
            self.review(id, now);
        }
    }

    /// Its socket is gone.
    pub(in crate::mqtt) fn remove_link(&mut self, link: LinkId, now: Time) {
        self.close(link, None, now);
        self.links.remove(&link);
    }

    /// Ends the sessions of users who are gone or have a new password, and holds the others to their new topics.
    pub(in crate::mqtt) fn set_users(&mut self, users: &Users, now: Time) {
        for id in self.sessions.keys().copied().collect::<Vec<_>>() {
            // What an ended session passes on can overflow and end another.
            let Some(session) = self.sessions.get_mut(&id) else { continue };
            match users.get(&session.user.name).filter(|user| user.has_password_of(&session.user)) {
                Some(user) if *user == session.user => continue,
                Some(user) => self.set_user(id, user.clone()),
                None => {
                    session.will = None;
                    let link = session.link;
                    link.and_then(|link| self.detach(link, Some(Reason::NotAuthorized), now));
                    self.end_session(id, now);
                }
            }
            self.is_dirty = true;
        }
    }

    pub(super) fn set_user(&mut self, id: SessionId, user: Arc<User>) {
        let session = self.session(id);
        session.will.take_if(|will| !user.may_publish(&will.message.topic));
        let freed = session.outbox.withdraw(|message| !user.may_read(&message.topic));
        session.user = user;
        self.queued_bytes -= freed;
    }

    pub(super) fn handle_disconnect(
        &mut self,
        link: LinkId,
        id: SessionId,
        disconnect: &Disconnect,
        now: Time,
    ) -> Result<(), Reason> {
        self.is_dirty |= self.sessions[&id].is_worth_saving();
        let session = self.session(id);
        match disconnect.session_expiry_interval_secs {
            Some(1..) if !session.is_persistent() => return Err(Reason::ProtocolError),
            Some(seconds) => session.expiry = expiry_of(seconds),
            None => {}
        }
        session.will.take_if(|_| disconnect.reason_code == Reason::NormalDisconnection);
        self.close(link, None, now);
        Ok(())
    }

    /// Does what is due for a session that has no link.
    pub(super) fn review(&mut self, id: SessionId, now: Time) {
        match self.sessions.get(&id) {
            Some(session) if session.has_expired(now) => self.end_session(id, now),
            Some(session) if session.is_will_due(now) => self.publish_will(id, now),
            _ => {}
        }
    }

    pub(super) fn session(&mut self, id: SessionId) -> &mut Session {
        self.sessions.get_mut(&id).expect("links, names and routes lead only to sessions that exist")
    }

    pub(super) fn insert_session(&mut self, id: SessionId, session: Session) {
        self.by_name.entry(session.user.name.clone()).or_default().insert(session.client_id.clone(), id);
        self.sessions.insert(id, session);
    }

    fn check_will(&self, will: LastWill, user: &User, now: Time) -> Result<Will, RelayError> {
        let delay = Duration::from_secs(will.will_delay_interval_sec.unwrap_or(0).into());
        let message = Message::from_will(will, now);
        match message.to_event() {
            _ if !message.response_topic.as_deref().is_none_or(is_topic_name) => Err(RelayError::ProtocolError),
            Err(sealbus::EventError::BadTopic) => Err(RelayError::TopicNameInvalid),
            Err(_) => Err(RelayError::QuotaExceeded),
            Ok(event) if self.allowed.as_ref().is_some_and(|grants| !grants.admits(&Parsed::new(&event))) => {
                Err(RelayError::NotAuthorized)
            }
            Ok(_) if self.may_publish && user.may_publish(&message.topic) && !is_reserved(&message.topic) => {
                Ok(Will { message, delay })
            }
            Ok(_) => Err(RelayError::NotAuthorized),
        }
    }

    /// The session to go on with, if there is one.
    fn take_over(&mut self, user: &str, client_id: &str, is_clean: bool, now: Time) -> Option<SessionId> {
        let id = *self.by_name.get(user)?.get(client_id)?;
        if let Some(link) = self.sessions[&id].link {
            self.detach(link, Some(Reason::SessionTakenOver), now);
        }
        if is_clean {
            self.end_session(id, now);
        } else {
            self.review(id, now);
        }
        self.sessions.contains_key(&id).then_some(id)
    }

    fn begin_session(&mut self, user: &Arc<User>, client_id: &str, now: Time) -> Result<SessionId, RelayError> {
        if self.sessions.len() >= MAX_SESSIONS
            || self.by_name.get(&user.name).map_or(0, |all| all.len()) >= user.max_sessions
        {
            return Err(RelayError::QuotaExceeded);
        }
        let id = self.new_id();
        self.insert_session(id, Session::new(user.clone(), client_id.into(), now));
        Ok(id)
    }

    fn detach(&mut self, link: LinkId, reason: Option<Reason>, now: Time) -> Option<SessionId> {
        let id = self.links.get_mut(&link)?.close(reason)?;
        if let Some(reason) = reason.filter(|_| !self.is_closing) {
            let code = u8::from(reason);
            self.warnings.warn(now, format_args!("closed {}: {reason:?} ({code:#04x})", self.sessions[&id]));
        }
        let session = self.session(id);
        (session.link, session.left_at) = (None, now);
        self.is_dirty |= self.sessions[&id].is_worth_saving();
        Some(id)
    }

    fn end_session(&mut self, id: SessionId, now: Time) {
        self.publish_will(id, now);
        let Some(session) = self.sessions.remove(&id) else { return };
        self.is_dirty |= session.is_persistent();
        self.by_name.get_mut(&session.user.name).and_then(|all| all.remove(&session.client_id));
        session.subscriptions.values().for_each(|subscription| self.routes.remove(id, subscription));
        self.queued_bytes -= session.outbox.bytes();
        session.outbox.into_undelivered().for_each(|parcel| self.pass_on(parcel, now));
    }
}

fn expiry_of(seconds: u32) -> Duration {
    Duration::from_secs(seconds.min(MAX_EXPIRY_SECONDS).into())
}
