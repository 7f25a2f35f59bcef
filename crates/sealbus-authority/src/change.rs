//! The steps of a change, and how the audit log tells of each.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use sealbus_crypto::Digest;
use sealbus_crypto::certificate::Algorithm;
use sealbus_crypto::module::{Approver, ModuleId};
use sealbus_crypto::stack::Layer;
use sealbus_model::{Bandwidth, Domain, Grant, NodeName, RoleName, StreamName, Time, View, describe_duration};

use super::alarms::Trouble;
use super::attestation::Allowance;
use super::partners::Relation;
use super::records::StreamSettings;
use crate::audit::{Fact, Text, kind};
use sealbus_proto::wire::attest::{Measurement, Platform};
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::partner::Limits;

#[derive(Debug)]
pub(super) enum Change {
    Founded { domain: Domain },
    Served { listen: String, advertise: Option<String>, has_relay: bool },
    ServerAdded { address: String },
    ServerForgotten { address: String },
    Invited { name: NodeName, kind: NodeKind, roles: BTreeSet<RoleName> },
    Joined { name: NodeName },
    Revoked { name: NodeName },
    Excluded { name: NodeName, stream: Option<StreamName> },
    Readmitted { name: NodeName },
    CertificateRenewed { name: NodeName, expires_at: Time },
    RelayListening { name: NodeName, address: Option<String> },
    StreamSet { name: StreamName, settings: StreamSettings },
    StreamMoved { name: StreamName, relay: Option<NodeName> },
    Rotated { stream: StreamName },
    Granted(Grant),
    GrantRevoked(Grant),
    GrantExpired(Grant),
    RunsPinned { stream: StreamName, publisher: NodeName, runs: u64 },
    ModuleAdded { name: String, version: u32, hash: Digest },
    ModuleStanding { name: String, module: ModuleId, is_banned: bool },
    ApproverReplaced(Approver),
    SwitchRequested { name: NodeName, module: Option<Layer> },
    Switched { name: NodeName, generation: u32, module: Layer },
    RootReplaced { algorithm: Algorithm, fingerprint: Digest },
    AlarmRaised { name: NodeName, trouble: Trouble },
    AlarmsCleared,
    Linked { ends: [NodeName; 2], latency: Duration, bandwidth: Option<Bandwidth> },
    Unlinked { ends: [NodeName; 2] },
    Attached { name: NodeName, at: Vec<NodeName> },
    Partnered { domain: Domain, relation: Relation, fingerprint: Digest },
    PartnershipEnded { domain: Domain },
    Limited { domain: Domain, limits: Limits },
    MeasurementAllowed(Allowance),
    MeasurementDenied(Measurement),
    AttestationPeriodSet(Duration),
    Attested { name: NodeName, platform: Platform, measurement: Option<Measurement> },
    AttestationFailed { name: NodeName, reason: String },
    AttestationLapsed { name: NodeName, reason: String },
    BackupKeySet,
    BackedUp,
    InviteVoided { name: NodeName },
    Restored { backed_up_at: Time },
    Recovered { through: Option<Time> },
}

impl Change {
    /// Whether it drops a pad's slices or a root's key, of which the store should then keep no trace.
    pub(super) fn erases_secrets(&self) -> bool {
        matches!(self, Self::Switched { .. } | Self::RootReplaced { .. })
    }

    pub(super) fn into_fact(self) -> Fact {
        match self {
            Self::Founded { domain } => told("founding", format!("the domain {domain} was made")),
            Self::Served { listen, advertise, has_relay } => {
                let (public, relay) = (clause(", advertised as", advertise), if has_relay { "its" } else { "no" });
                told("server", format!("it listens on {listen}{public}, with {relay} built-in relay"))
            }
            Self::ServerAdded { address } => told("server", format!("a further server is at {address}")),
            Self::ServerForgotten { address } => told("server", format!("the server at {address} was forgotten")),
            Self::Invited { name, kind, roles } => {
                about("invite", name, format!("was invited as a {kind}{}", clause(", with the roles", list(roles))))
            }
            Self::InviteVoided { name } => about("invite", name, "had its open invite voided by a restore"),
            Self::Joined { name } => about("join", name, "joined"),
            Self::Revoked { name } => about("revocation", name, "was revoked"),
            Self::Excluded { name, stream } => {
                let text =
                    format!("was excluded from its roles' and its domain's grants{}", clause(" on", stream.as_ref()));
                Fact { stream, ..about("revocation", name, text) }
            }
            Self::Readmitted { name } => about("grant", name, "was readmitted to its roles' and its domain's grants"),
            Self::CertificateRenewed { name, expires_at } => {
                about("certificate", name, format!("was certified until {expires_at}"))
            }
            Self::RelayListening { name, address } => {
                about("network", name, address.map_or("has no port".into(), |at| format!("listens at {at}")))
            }
            Self::StreamSet { name, settings } => Fact {
                share_per_event: settings.broker.map(|broker| broker.mode.shares_per_event),
                ..on(kind::STREAM, name, describe_settings(&settings))
            },
            Self::StreamMoved { name, relay } => {
                on("network", name, relay.map_or("has no relay".into(), |relay| format!("is kept at {relay}")))
            }
            Self::Rotated { stream } => on("rotation", stream, "had its keys rotated"),
            Self::Granted(grant) => of_grant("grant", grant, "was given"),
            Self::GrantRevoked(grant) => of_grant("revocation", grant, "lost"),
            Self::GrantExpired(grant) => of_grant("expiry", grant, "came to the end of"),
            Self::RunsPinned { stream, publisher, runs } => {
                let text = format!("had the ends of its runs on {stream} pinned, {runs} in all");
                Fact { stream: Some(stream), ..about("pin", publisher, text) }
            }
            Self::ModuleAdded { name, version, hash } => {
                told("module", format!("version {version} of the module {name} was added, with the hash {hash}"))
            }
            Self::ModuleStanding { name, module, is_banned } => {
                let hash = if let ModuleId::Added(hash) = module { Some(hash) } else { None };
                let (hash, standing) = (clause(" with the hash", hash), if is_banned { "banned" } else { "allowed" });
                told("module", format!("the module {name}{hash} is {standing}"))
            }
            Self::ApproverReplaced(approver) => {
                told("module", format!("modules are approved by the key {}", approver.0))
            }
            Self::SwitchRequested { name, module } => {
                about("pad", name, format!("is to switch its link's key{}", clause(", and its module to", module)))
            }
            Self::Switched { name, generation, module } => {
                about("pad", name, format!("has its link in generation {generation}, with {module:#}"))
            }
            Self::RootReplaced { algorithm, fingerprint } => {
                told("root", format!("the root is {algorithm} {fingerprint}"))
            }
            Self::AlarmRaised { name, trouble } => about("alarm", name, format!("raised an alarm: {trouble}")),
            Self::AlarmsCleared => told("alarm", "the alarms were cleared"),
            Self::Linked { ends: [one, other], latency, bandwidth } => {
                let (latency, bandwidth) = (describe_duration(latency), clause(" and", bandwidth));
                told("network", format!("{one} and {other} are linked, with {latency}{bandwidth}"))
            }
            Self::Unlinked { ends: [one, other] } => told("network", format!("{one} and {other} are no longer linked")),
            Self::Attached { name, at } => {
                about("network", name, format!("attaches at {}", list(at).unwrap_or("any relay".into())))
            }
            Self::Partnered { domain, relation, fingerprint } => {
                about("peering", domain, format!("became a {relation}, with the fingerprint {fingerprint}"))
            }
            Self::PartnershipEnded { domain } => about("revocation", domain, "is no longer a peer, child or parent"),
            Self::Limited { domain, limits } => {
                let roles = limits.roles.map(|roles| list(roles).unwrap_or("none".into()));
                let counts = [clause(", members", limits.nodes), clause(", streams", limits.streams)].concat();
                let peers = if limits.forbids_peers { "may not" } else { "may" };
                about("peering", domain, format!("{peers} have peers{counts}{}", clause(", roles", roles)))
            }
            Self::MeasurementAllowed(Allowance { measurement, min_patch, accepted, until }) => {
                let terms =
                    [clause(", from patch", min_patch), clause(", despite", list(accepted)), clause(", until", until)];
                told("attestation", format!("brokers may run {measurement}{}", terms.concat()))
            }
            Self::MeasurementDenied(measurement) => told("attestation", format!("brokers may not run {measurement}")),
            Self::AttestationPeriodSet(period) => {
                told("attestation", format!("brokers attest every {}", describe_duration(period)))
            }
            Self::Attested { name, platform, measurement } => {
                about("attestation", name, format!("passed on {platform}{}", clause(", running", measurement)))
            }
            Self::AttestationFailed { name, reason } => about("attestation", name, format!("failed: {reason}")),
            Self::AttestationLapsed { name, reason } => about("attestation", name, format!("lapsed: {reason}")),
            Self::BackupKeySet => told("backup", "backups are sealed to a new key"),
            Self::BackedUp => told("backup", "a backup was made"),
            Self::Restored { backed_up_at } => Fact {
                since: Some(Text(backed_up_at)),
                ..told(kind::RESTORE, format!("the backup of {backed_up_at} was restored, and later entries are lost"))
            },
            Self::Recovered { through: Some(time) } => {
                told(kind::RECOVERY, format!("a node brought back the policy of {time}"))
            }
            Self::Recovered { through: None } => told(kind::RECOVERY, "no node brought back a later policy"),
        }
    }
}

fn told(kind: &str, text: impl Into<String>) -> Fact {
    Fact { kind: kind.into(), text: text.into(), ..Fact::default() }
}

pub(super) fn about(kind: &str, who: impl Display, text: impl Display) -> Fact {
    Fact { who: Some(who.to_string()), ..told(kind, format!("{who} {text}")) }
}

pub(super) fn on(kind: &str, stream: StreamName, text: impl Display) -> Fact {
    let text = format!("{stream} {text}");
    Fact { stream: Some(stream), ..told(kind, text) }
}

fn of_grant(kind: &str, Grant { id, who, action, stream, scope, until, history, pin }: Grant, verb: &str) -> Fact {
    let terms = [clause(", until", until), clause(", with", history.then_some("history")), clause(", pinned to", pin)];
    let text = format!("{verb} grant {id}, to {action} on {stream}: {scope}{}", terms.concat());
    Fact { stream: Some(stream), view: Some(View::new([scope])), ..about(kind, who, text) }
}

fn describe_settings(settings: &StreamSettings) -> String {
    let StreamSettings {
        stack,
        lease,
        retention,
        rotate_every,
        rate,
        bandwidth,
        broker,
        mesh,
        carrier,
        trusts_foreign_publishers,
    } = settings;
    let accepts = |wanted: bool, what| clause(", accepts", wanted.then_some(what));
    let terms = [
        clause(", via", carrier.as_ref().map(|carrier| &carrier.url)),
        clause(", indexed by", mesh.as_ref().and_then(|mesh| list(mesh.schema.attributes()))),
        accepts(broker.is_some_and(|broker| broker.accepts_simulated), "simulated brokers"),
        accepts(broker.is_some_and(|broker| broker.accepts_trusted), "trusted brokers"),
        accepts(broker.is_some_and(|broker| broker.mode.shares_per_event), "shares for each event"),
        clause(", trusts", trusts_foreign_publishers.then_some("foreign publishers")),
        clause(", shape", broker.and_then(|broker| broker.mode.shape)),
        clause(", rotation every", rotate_every.map(describe_duration)),
        clause(", rate", *rate),
        clause(", bandwidth", *bandwidth),
    ];
    let (lease, kept) = (describe_duration(*lease), describe_duration(retention.time));
    format!("has mode {}, stack {stack:#}, lease {lease}, retention {kept}{}", settings.mode(), terms.concat())
}

fn clause(words: &str, value: Option<impl Display>) -> String {
    value.map(|value| format!("{words} {value}")).unwrap_or_default()
}

fn list(items: impl IntoIterator<Item = impl Display>) -> Option<String> {
    items.into_iter().map(|item| item.to_string()).reduce(|all, next| format!("{all} {next}"))
}
