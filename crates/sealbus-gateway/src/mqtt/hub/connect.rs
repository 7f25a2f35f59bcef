//! CONNECT and DISCONNECT, and changes to a session's user (5.0, 3.1, 3.2 and 3.14).

use std::sync::Arc;
use std::time::Duration;

use rmqtt_codec::v5::{
    Connect, ConnectAck, ConnectAckReason, Disconnect, DisconnectReasonCode as DisconnectReason, LastWill, Packet,
};
use sealbus_model::{ParsedEvent, Time};
use tokio::sync::Notify;

use super::bridge::{BRIDGE_WINDOW, LAST_BRIDGE_ID, is_state_topic};
use super::ids::{LinkId, SessionId};
use super::link::{Link, MAX_TOPIC_ALIASES};
use super::session::{Session, Will};
use super::state::Hub;
use crate::mqtt::message::{Message, is_reserved, is_topic_name};
use crate::mqtt::users::{User, Users};
use crate::mqtt::wire::{Greeting, MAX_PACKET_BYTES};

const MAX_SESSIONS: usize = 65_536;
const MAX_CLIENT_ID_BYTES: usize = 256;
/// The longest that a session outlives its connection. Abandoned sessions would otherwise fill the table for good.
const MAX_EXPIRY_SECONDS: u32 = 30 * 24 * 3600;

/// The CONNECT of a client that has logged in.
pub(crate) struct ConnectRequest {
    pub(crate) greeting: Greeting,
    pub(crate) user: Arc<User>,
    /// Notified when there is something to send.
    pub(crate) wake: Arc<Notify>,
}

impl Hub {
    /// Makes a link for the client, with a new or resumed session, and queues its CONNACK.
    pub(crate) fn connect(&mut self, request: ConnectRequest, now: Time) -> Result<LinkId, ConnectAckReason> {
        let ConnectRequest { greeting: Greeting { version, mut connect, has_bridge_level }, user, wake } = request;
        // In version 5, only its will shows a bridge. That will is not for the stream.
        let is_bridge = connect.last_will.take_if(|will| is_state_topic(&will.topic)).is_some() || has_bridge_level;
        let will = connect.last_will.take().map(|will| self.check_will(will, &user, now)).transpose()?;
        match &*connect {
            // A will is queued even when the uplink is full, so clients that come and go could otherwise queue them
            // without end.
            _ if self.is_settling || self.is_closing || (will.is_some() && self.is_uplink_full()) => {
                return Err(ConnectAckReason::ServerUnavailable);
            }
            Connect { auth_method: Some(_), .. } => return Err(ConnectAckReason::BadAuthenticationMethod),
            Connect { auth_data: Some(_), .. } => return Err(ConnectAckReason::ProtocolError),
            _ if connect.client_id.len() > MAX_CLIENT_ID_BYTES => {
                return Err(ConnectAckReason::ClientIdentifierNotValid);
            }
            _ => {}
        }
        let link_id = self.new_id();
        let assigned = connect.client_id.is_empty().then(|| format!("auto{link_id:016x}"));
        let client_id = assigned.as_deref().unwrap_or(&connect.client_id);
        let resumed = self.take_over(&user.name, client_id, connect.clean_start, now);
        let id = resumed.map_or_else(|| self.begin_session(&user, client_id, now), Ok)?;

        // Mosquitto 2.0 cannot ask for an expiry interval, although its bridge expects the session to be kept.
        let asked = match connect.session_expiry_interval_secs {
            0 if is_bridge && !connect.clean_start => u32::MAX,
            asked => asked,
        };
        let session = self.session(id);
        (session.link, session.will, session.expiry) = (Some(link_id), will, expiry_of(asked));
        (session.is_bridge, session.has_no_local) = (is_bridge, session.has_no_local || is_bridge);
        if is_bridge {
            tracing::info!("{session} has connected as a bridge");
        }
        session.outbox.begin_connection();
        self.is_dirty |= self.sessions[&id].needs_saving() || resumed.is_some();
        let mut link = Link::new(id, version, &connect, wake, now);
        if is_bridge {
            (link.window, link.last_id) = (link.window.min(BRIDGE_WINDOW), LAST_BRIDGE_ID);
        }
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

    /// Forgets a link whose socket is gone.
    pub(crate) fn remove_link(&mut self, link: LinkId, now: Time) {
        self.close(link, None, now);
        self.links.remove(&link);
    }

    /// Ends the sessions of users who are gone or have a new password, and holds the others to their new topics.
    pub(crate) fn set_users(&mut self, users: &Users, now: Time) {
        for id in self.sessions.keys().copied().collect::<Vec<_>>() {
            let Some(session) = self.sessions.get_mut(&id) else { continue };
            match users.get(&session.user.name).filter(|user| user.has_login_of(&session.user)) {
                Some(user) if *user == session.user => continue,
                Some(user) => self.set_user(id, user.clone()),
                None => {
                    session.will = None;
                    let link = session.link;
                    link.and_then(|link| self.detach(link, Some(DisconnectReason::NotAuthorized), now));
                    self.end_session(id, now);
                }
            }
            self.is_dirty = true;
        }
    }

    /// Gives a session its user's new topics, and drops the will and the messages that those forbid.
    pub(super) fn set_user(&mut self, id: SessionId, user: Arc<User>) {
        let session = self.session(id);
        session.will.take_if(|will| !will.message.to_event().is_ok_and(|event| user.check_publish(&event).is_ok()));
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
    ) -> Result<(), DisconnectReason> {
        self.is_dirty |= self.sessions[&id].needs_saving();
        let session = self.session(id);
        match disconnect.session_expiry_interval_secs {
            Some(1..) if !session.is_persistent() => return Err(DisconnectReason::ProtocolError),
            Some(seconds) => session.expiry = expiry_of(seconds),
            None => {}
        }
        session.will.take_if(|_| disconnect.reason_code == DisconnectReason::NormalDisconnection);
        self.close(link, None, now);
        Ok(())
    }

    fn check_will(&self, will: LastWill, user: &User, now: Time) -> Result<Will, ConnectAckReason> {
        let delay = Duration::from_secs(will.will_delay_interval_sec.unwrap_or(0).into());
        let message = Message::from_will(will, now);
        match message.to_event() {
            _ if !message.response_topic.as_deref().is_none_or(is_topic_name) => Err(ConnectAckReason::ProtocolError),
            Err(sealbus::EventError::BadTopic) => Err(ConnectAckReason::TopicNameInvalid),
            Err(_) => Err(ConnectAckReason::QuotaExceeded),
            Ok(event)
                if self.publish_grant.as_ref().is_some_and(|grants| !grants.admits(&ParsedEvent::new(&event))) =>
            {
                Err(ConnectAckReason::NotAuthorized)
            }
            Ok(event) if self.may_publish && user.check_publish(&event).is_ok() && !is_reserved(&message.topic) => {
                Ok(Will { message, delay })
            }
            Ok(_) => Err(ConnectAckReason::NotAuthorized),
        }
    }

    /// Closes any other link with this client id. Returns the session to resume, if there is one.
    fn take_over(&mut self, user: &str, client_id: &str, is_clean: bool, now: Time) -> Option<SessionId> {
        let id = *self.by_name.get(user)?.get(client_id)?;
        if let Some(link) = self.sessions[&id].link {
            self.detach(link, Some(DisconnectReason::SessionTakenOver), now);
        }
        if is_clean {
            self.end_session(id, now);
        } else {
            self.expire_session(id, now);
        }
        self.sessions.contains_key(&id).then_some(id)
    }

    fn begin_session(&mut self, user: &Arc<User>, client_id: &str, now: Time) -> Result<SessionId, ConnectAckReason> {
        if self.sessions.len() >= MAX_SESSIONS
            || self.by_name.get(&user.name).map_or(0, |all| all.len()) >= user.max_sessions
        {
            return Err(ConnectAckReason::QuotaExceeded);
        }
        let id = self.new_id();
        self.insert_session(id, Session::new(user.clone(), client_id.into(), now));
        Ok(id)
    }
}

fn expiry_of(seconds: u32) -> Duration {
    Duration::from_secs(seconds.min(MAX_EXPIRY_SECONDS).into())
}
