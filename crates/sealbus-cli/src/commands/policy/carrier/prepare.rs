//! Trying a carrier, and making it ready for a stream. This comes before the commit, so no stream is added or changed
//! that its carrier would not take.

use std::io;
use std::sync::Arc;

use sealbus_authority::{CarrierOptions, Stream, StreamOptions};
use sealbus_carrier::{CarrierInfo, CarrierSession};
use sealbus_net::socket;
use sealbus_proto::wire::carrier::{CarrierAccess, MAX_MESSAGE_BYTES, MIN_MESSAGE_BYTES};

use super::logs::PendingLogs;
use crate::args::CarrierDangers;
use crate::failure::{Exit, Failure};
use crate::values::describe_size;

const UNCHANGED: &str = "the stream was not added or changed";
const PERMISSIONS: &str = "check the user and its permissions: `sealbus stream permissions STREAM` prints what members \
    need, and docs/carriers.md what the set-up user does";

/// Makes the carrier ready for the stream that `rehearse` gives, and puts what it learns of the carrier into `options`.
/// `before` is the stream as it is now, unless it is new.
pub(in crate::commands::policy) async fn prepare(
    logs: &mut PendingLogs<'_>,
    options: &mut StreamOptions,
    before: Option<&Stream>,
    dangers: CarrierDangers,
    rehearse: impl Fn(&StreamOptions) -> Result<Stream, Failure>,
) -> Result<(), Failure> {
    let is_touched =
        options.carrier != CarrierOptions::default() || options.retain.is_some() || options.retain_bytes.is_some();
    let Some(first) = is_touched.then(|| rehearse(options)).transpose()?.and_then(Trial::of) else { return Ok(()) };
    first.refuse_plaintext(before, dangers)?;
    let (info, has_members) = first.survey().await?;
    let stated = info.max_message_bytes.map(|bytes| bytes.min(MAX_MESSAGE_BYTES));
    if let Some(small) = stated.filter(|bytes| *bytes < MIN_MESSAGE_BYTES) {
        let cause = format!("it limits a message to {small} bytes, and at least 64KiB are needed");
        return Err(first.unusable(&io::Error::other(cause)));
    }
    if let Some((asked, stated)) = options.carrier.max_message_bytes.zip(stated).filter(|(asked, most)| asked > most) {
        let [asked, stated] = [asked, stated].map(|bytes| describe_size(bytes.into()));
        say!("note: the carrier allows messages of {stated}, so that is the limit, and not {asked}");
    }
    let kept = options.carrier.url.is_none().then_some(first.member.carrier.max_message_bytes);
    options.carrier.max_message_bytes = options.carrier.max_message_bytes.or(kept).into_iter().chain(stated).min();
    options.carrier.cluster = Some(info.cluster);

    let Some(trial) = Trial::of(rehearse(options)?) else { return Ok(()) };
    // The other servers of a cluster may be beyond loopback.
    trial.refuse_plaintext(before, dangers)?;
    let member = trial.session(if has_members { &trial.member } else { &trial.setup });
    sealbus_carrier::check_limit(&member).await.map_err(|error| trial.too_large(&error))?;
    sealbus_carrier::check_connections(&member).await.map_err(|error| trial.unusable(&error))?;
    trial.refuse_shared_setup(before, dangers).await?;
    logs.provision(&trial.stream, before, &trial.setup, &member).await.map_err(|error| trial.unusable(&error))?;
    if info.refuses_retained {
        say!(
            "warning: the broker keeps no retained messages, so an idle publisher hears of a revocation only \
             from the authority"
        );
    }
    if !has_members {
        let name = trial.stream.name.local();
        say!("warning: nothing can be published or read yet, since the stream's members have no credentials");
        say!("help: make a user with what `sealbus stream permissions {name}` prints");
        say!("help: then run: sealbus stream set {name} --via-credentials FILE");
    }
    Ok(())
}

/// A stream as it would be, with its members' and its authority's ways to the carrier.
struct Trial {
    stream: Stream,
    member: CarrierAccess,
    setup: CarrierAccess,
}

impl Trial {
    fn of(stream: Stream) -> Option<Self> {
        Some(Self { member: stream.via()?, setup: stream.setup_via()?, stream })
    }

    fn session(&self, via: &CarrierAccess) -> CarrierSession {
        CarrierSession::new(self.stream.id, via.clone().into(), Arc::default())
    }

    /// Asks the carrier about itself. Also returns whether members can log in, which they need not yet: their
    /// permissions name the stream's id.
    async fn survey(&self) -> Result<(CarrierInfo, bool), Failure> {
        let as_member = sealbus_carrier::survey(&self.session(&self.member)).await;
        if self.member == self.setup {
            return Ok((as_member.map_err(|error| self.unusable(&error))?, true));
        }
        let as_setup = sealbus_carrier::survey(&self.session(&self.setup)).await;
        let as_setup = as_setup.map_err(|error| self.unusable(&error).note("that was with the set-up credentials"))?;
        match as_member {
            Ok(info) => Ok((info, true)),
            Err(_) if !self.member.credentials.has_login() => Ok((as_setup, false)),
            Err(error) => Err(self.unusable(&error).note("that was with the members' credentials")),
        }
    }

    /// Refuses to send a secret beyond loopback without TLS, unless that is so already.
    fn refuse_plaintext(&self, before: Option<&Stream>, dangers: CarrierDangers) -> Result<(), Failure> {
        let is_exposed = |via: &CarrierAccess| {
            via.credentials.sends_secret()
                && !via.uses_tls()
                && !via.carrier.servers().all(|one| socket::is_local_only(one))
        };
        let is_newly_exposed = |via: &CarrierAccess, old: Option<CarrierAccess>| {
            is_exposed(via)
                && old.is_none_or(|old| {
                    !is_exposed(&old) || (&old.credentials, &old.carrier.url) != (&via.credentials, &via.carrier.url)
                })
        };
        let is_unsafe = is_newly_exposed(&self.member, before.and_then(Stream::via))
            || is_newly_exposed(&self.setup, before.and_then(Stream::setup_via));
        if !is_unsafe || dangers.danger_plaintext {
            return Ok(());
        }
        Err(Failure::new(
            Exit::BadInput,
            "without TLS, the carrier's password or token would cross the network in the clear",
        )
        .note(UNCHANGED)
        .help("begin --via with tls:// or mqtts://; on a network that you trust, add --danger-plaintext"))
    }

    /// Refuses to give members credentials that can destroy the log, unless they have them already.
    async fn refuse_shared_setup(&self, before: Option<&Stream>, dangers: CarrierDangers) -> Result<(), Failure> {
        let is_harmless = dangers.danger_share_setup
            || !self.member.credentials.has_login()
            || !sealbus_carrier::may_change_log(&self.session(&self.member))
                .await
                .map_err(|error| self.unusable(&error))?;
        if is_harmless {
            return Ok(());
        }
        let cause = "every member gets the --via-credentials, and with these any of them could delete the stream's log";
        let remedy = format!(
            "name them with --via-setup-credentials, and give members a user with what `sealbus stream permissions {}` \
             then prints",
            self.stream.name.local()
        );
        if before.and_then(Stream::via).is_some_and(|old| old.has_log && old.credentials == self.member.credentials) {
            say!("warning: {cause}");
            say!("help: {remedy}");
            return Ok(());
        }
        Err(Failure::new(Exit::BadInput, cause)
            .note(UNCHANGED)
            .help(remedy)
            .help("if the server has only one user, and you trust every member, add --danger-share-setup"))
    }

    fn too_large(&self, error: &io::Error) -> Failure {
        let (url, limit) = (&self.member.carrier.url, self.member.carrier.max_message_bytes);
        let lower = (limit.next_power_of_two() / 2).max(MIN_MESSAGE_BYTES);
        Failure::new(
            Exit::Unreachable,
            format!("{url} did not pass on a message of {}: {error}", describe_size(limit.into())),
        )
        .note(UNCHANGED)
        .help(format!("give its real limit, as in --via-limit {}", describe_size(lower.into())))
    }

    fn unusable(&self, error: &io::Error) -> Failure {
        Failure::new(Exit::Unreachable, format!("cannot use the carrier {}: {error}", self.member.carrier.url))
            .note(UNCHANGED)
            .help(remedy(&error.to_string()))
    }
}

/// The remedy for a carrier's error. It goes by the words, since the libraries pass most causes on only as text.
fn remedy(cause: &str) -> &'static str {
    let remedies = [
        ("insufficient storage", "JetStream reserves the whole --retain-size, so name a smaller one"),
        ("max bytes", "the account allows only streams with a limit, so give --retain-size"),
        ("replicas", "--replicas can be at most the number of servers in the cluster"),
        ("no suitable peers", "the cluster needs --replicas servers, each with room for --retain-size"),
        ("UnknownIssuer", "name its certificate authority in the --via-credentials file, as ca = \"FILE\""),
        ("connections at once", "raise the carrier's limit on the connections or sessions of one user"),
        ("number of streams", "raise the account's max_streams: each stream needs two"),
        ("may or may not", "run the command again, so that JetStream's limits and the stream's agree"),
        ("iolation", PERMISSIONS),
        ("NotAuthorized", PERMISSIONS),
        ("at least 64KiB", "raise the carrier's limit: max_payload in NATS, or max_packet_size in Mosquitto"),
        ("ubscriptions", "raise the carrier's limit on the subscriptions of one connection"),
        ("no responders", "check that JetStream is on for this account, and --via-domain"),
    ];
    remedies.into_iter().find(|(words, _)| cause.contains(words)).map_or(
        "check the server, --via and --via-credentials; tls://, mqtts://, a ca and a certificate each turn TLS on",
        |(_, remedy)| remedy,
    )
}
