//! The words in which the audit log tells of each step of a draft.

use std::collections::BTreeSet;
use std::fmt::Display;

use sealbus_crypto::module::ModuleId;
use sealbus_model::{Domain, Grant, RoleName, StreamName, View, describe_duration};

use super::log::{Fact, kind};
use super::tables::Text;
use crate::identity::tables::Profile;
use crate::modes::tables::Allowance;
use crate::policy::tables::StreamSettings;
use crate::state::Change;

impl Change {
    /// Who takes this step whichever command it comes with: a node, or the domain's authority. `None` for any other
    /// step.
    pub(super) fn own_maker(&self, domain: &Domain) -> Option<String> {
        match self {
            Self::Joined { name, .. }
            | Self::JoinsCounted { name, .. }
            | Self::KeysReplaced { name, .. }
            | Self::OldKeysRefused { name }
            | Self::RelayListening { name, .. }
            | Self::Switched { name, .. }
            | Self::Refilled { name, .. }
            | Self::LostHeadShown { name } => Some(name.to_string()),
            Self::GrantExpired(_)
            | Self::CertificateRenewed { .. }
            | Self::RunsCutOff { .. }
            | Self::AlarmRaised { .. }
            | Self::AlarmEnded { .. }
            | Self::AttestationExpired { .. } => Some(domain.to_string()),
            _ => None,
        }
    }

    pub(super) fn into_fact(self) -> Fact {
        match self {
            Self::DomainCreated { domain } => fact("founding", format!("the domain {domain} was made")),
            Self::ServerConfigured { listen, advertise, has_relay } => {
                let (public, relay) = (clause(", advertised as", advertise), if has_relay { "its" } else { "no" });
                fact("server", format!("it listens on {listen}{public}, with {relay} built-in relay"))
            }
            Self::ServerAdded { address } => fact("server", format!("a further server is at {address}")),
            Self::ServerForgotten { address } => fact("server", format!("the server at {address} was forgotten")),
            Self::Invited { name, kind, node, terms, is_reusable } => {
                let what = if is_reusable { "the reusable invite" } else { "the node" };
                let text = match terms {
                    Some((roles, profile)) => {
                        format!("was invited as a {kind}{}; {what} is {node:.8}", describe_member(roles, profile))
                    }
                    None => format!("was given one more invite; {what} is {node:.8}"),
                };
                fact_about("invite", name, text)
            }
            Self::JoinsCounted { name, invite, count } => {
                fact_about("join", name, format!("had more nodes join with the reusable invite {invite:.8}: {count}"))
            }
            Self::MemberSet { name, roles, profile } => {
                let terms = Some(describe_member(roles, profile)).filter(|terms| !terms.is_empty());
                fact_about("member", name, format!("is now a member{}", terms.unwrap_or(", with no roles".into())))
            }
            Self::NodeRevoked { name, node, is_reusable: false } => {
                fact_about("revocation", name, format!("lost the node {node:.8}"))
            }
            Self::NodeRevoked { name, node, is_reusable: true } => {
                fact_about("revocation", name, format!("lost the reusable invite {node:.8}, and its nodes"))
            }
            Self::InviteVoided { name } => fact_about("invite", name, "had its open invite voided by a restore"),
            Self::Joined { name, node } => fact_about("join", name, format!("joined, as the node {node:.8}")),
            Self::Revoked { name } => fact_about("revocation", name, "was revoked"),
            Self::Excluded { name, stream } => {
                let text =
                    format!("was excluded from its roles' and its domain's grants{}", clause(" on", stream.as_ref()));
                Fact { stream, ..fact_about("revocation", name, text) }
            }
            Self::Readmitted { name } => {
                fact_about("grant", name, "was readmitted to its roles' and its domain's grants")
            }
            Self::KeysOrdered { name, admits_copy: false } => {
                fact_about("rekey", name, "is to replace its private keys")
            }
            Self::KeysOrdered { name, admits_copy: true } => {
                fact_about("rekey", name, "is to replace its private keys, from any copy of its home")
            }
            Self::KeysReplaced { name, fingerprint, is_signed } => {
                let signed = if is_signed { "signed" } else { "not signed" };
                fact_about("rekey", name, format!("has the keys {fingerprint}, {signed} by its earlier ones"))
            }
            Self::OldKeysRefused { name } => {
                fact_about("rekey", name, "uses its new keys, and certificates for the earlier ones are refused")
            }
            Self::CertificateRenewed { name, expires_at } => {
                fact_about("certificate", name, format!("was certified until {expires_at}"))
            }
            Self::RelayListening { name, address } => {
                fact_about("network", name, address.map_or("has no port".into(), |at| format!("listens at {at}")))
            }
            Self::StreamSet { name, settings } => Fact {
                share_per_event: settings.broker.map(|broker| broker.mode.shares_per_event),
                ..fact_on_stream(kind::STREAM, name, describe_settings(&settings))
            },
            Self::StreamMoved { name, relay } => fact_on_stream(
                "network",
                name,
                relay.map_or("has no relay".into(), |relay| format!("is kept at {relay}")),
            ),
            Self::StreamRemoved { name } => fact_on_stream("removal", name, "was removed, with its logs"),
            Self::CopiesPlaced { name, relays } => {
                fact_on_stream("network", name, format!("has copies at {}", list(relays).unwrap_or_default()))
            }
            Self::LogMoved { name, from, to } => fact_on_stream(
                "network",
                name,
                format!("had its log moved from {from} to {}", list(to).unwrap_or_default()),
            ),
            Self::Drained { name, to } => fact_about("network", name, format!("was drained to {to}")),
            Self::AlarmEnded { name, cause } => {
                fact_about("alarm", name, format!("no longer has the alarm that {cause}"))
            }
            Self::Rotated { stream } => fact_on_stream("rotation", stream, "had its keys rotated"),
            Self::Erased { stream, prefixes } => {
                let noun = if prefixes == 1 { "prefix" } else { "prefixes" };
                fact_on_stream("erasure", stream, format!("had {prefixes} {noun} of its partitions erased"))
            }
            Self::Granted(grant) => fact_of_grant("grant", grant, "was given"),
            Self::GrantRevoked(grant) => fact_of_grant("revocation", grant, "lost"),
            Self::GrantExpired(grant) => fact_of_grant("expiry", grant, "came to the end of"),
            Self::RunsCutOff { stream, publisher, runs } => {
                let text = format!("had the ends of its runs on {stream} pinned, {runs} in all");
                Fact { stream: Some(stream), ..fact_about("pin", publisher, text) }
            }
            Self::ModuleAdded { name, version, hash } => {
                fact("module", format!("version {version} of the module {name} was added, with the hash {hash}"))
            }
            Self::ModuleBanSet { name, module, is_banned } => {
                let hash = if let ModuleId::Added(hash) = module { Some(hash) } else { None };
                let (hash, status) = (clause(" with the hash", hash), if is_banned { "banned" } else { "allowed" });
                fact("module", format!("the module {name}{hash} is {status}"))
            }
            Self::ApproverReplaced(approver) => {
                fact("module", format!("modules are approved by the key {}", approver.0))
            }
            Self::SwitchRequested { name, module } => {
                fact_about("pad", name, format!("is to switch its link's key{}", clause(", and its module to", module)))
            }
            Self::Switched { name, generation, module } => {
                fact_about("pad", name, format!("has its link in generation {generation}, with {module:#}"))
            }
            Self::RefillRequested { name } => fact_about("pad", name, "is to refill its pad"),
            Self::Refilled { name, generation } => {
                fact_about("pad", name, format!("has refilled its pad, and has its link in generation {generation}"))
            }
            Self::RootReplaced { algorithm, fingerprint } => {
                fact("root", format!("the root is {algorithm} {fingerprint}"))
            }
            Self::AlarmRaised { name, cause } => fact_about("alarm", name, format!("raised an alarm: {cause}")),
            Self::AlarmsCleared => fact("alarm", "the alarms were cleared"),
            Self::Linked { ends: [one, other], latency, bandwidth } => {
                let (latency, bandwidth) = (describe_duration(latency), clause(" and", bandwidth));
                fact("network", format!("{one} and {other} are linked, with {latency}{bandwidth}"))
            }
            Self::Unlinked { ends: [one, other] } => fact("network", format!("{one} and {other} are no longer linked")),
            Self::Attached { name, at } => {
                fact_about("network", name, format!("attaches at {}", list(at).unwrap_or("any relay".into())))
            }
            Self::Partnered { domain, relation, fingerprint } => {
                fact_about("peering", domain, format!("became a {relation}, with the fingerprint {fingerprint}"))
            }
            Self::PartnershipEnded { domain } => {
                fact_about("revocation", domain, "is no longer a peer, child or parent")
            }
            Self::Limited { domain, limits } => {
                let roles = limits.roles.map(|roles| list(roles).unwrap_or("none".into()));
                let counts = [clause(", members", limits.nodes), clause(", streams", limits.streams)].concat();
                let peers = if limits.forbids_peers { "may not" } else { "may" };
                fact_about("peering", domain, format!("{peers} have peers{counts}{}", clause(", roles", roles)))
            }
            Self::MeasurementAllowed(Allowance { measurement, min_patch, accepted, until }) => {
                let terms =
                    [clause(", from patch", min_patch), clause(", despite", list(accepted)), clause(", until", until)];
                fact("attestation", format!("brokers may run {measurement}{}", terms.concat()))
            }
            Self::MeasurementDenied(measurement) => fact("attestation", format!("brokers may not run {measurement}")),
            Self::AttestationPeriodSet(period) => {
                fact("attestation", format!("brokers attest every {}", describe_duration(period)))
            }
            Self::Attested { name, platform, measurement } => {
                fact_about("attestation", name, format!("passed on {platform}{}", clause(", running", measurement)))
            }
            Self::AttestationFailed { name, reason } => fact_about("attestation", name, format!("failed: {reason}")),
            Self::AttestationExpired { name, reason } => fact_about("attestation", name, format!("lapsed: {reason}")),
            Self::BackupKeySet => fact("backup", "backups are sealed to a new key"),
            Self::BackedUp => fact("backup", "a backup was made"),
            Self::Restored { backed_up_at } => Fact {
                since: Some(Text(backed_up_at)),
                ..fact(kind::RESTORE, format!("the backup of {backed_up_at} was restored, and later entries are lost"))
            },
            Self::RollbackFound => fact(kind::RECOVERY, "the store was rolled back, and later entries are lost"),
            Self::LostHeadShown { name } => {
                fact(kind::RECOVERY, format!("{name} brought back revocations that were lost"))
            }
            Self::CopyMerged { made_at } => {
                fact(kind::RECOVERY, format!("a node brought back the policy of {made_at}"))
            }
            Self::RecoveryConfirmed => fact(kind::RECOVERY, "the recovery was confirmed"),
        }
    }
}

fn fact(kind: &str, text: impl Into<String>) -> Fact {
    Fact { kind: kind.into(), text: text.into(), ..Fact::default() }
}

/// A fact whose text begins with the node, role or domain that it concerns.
pub(super) fn fact_about(kind: &str, who: impl Display, text: impl Display) -> Fact {
    Fact { who: Some(who.to_string()), ..fact(kind, format!("{who} {text}")) }
}

/// A fact whose text begins with the stream that it concerns.
pub(super) fn fact_on_stream(kind: &str, stream: StreamName, text: impl Display) -> Fact {
    let text = format!("{stream} {text}");
    Fact { stream: Some(stream), ..fact(kind, text) }
}

fn fact_of_grant(kind: &str, Grant { id, who, action, stream, scope, until, history, pin }: Grant, verb: &str) -> Fact {
    let terms = [clause(", until", until), clause(", with", history.then_some("history")), clause(", pinned to", pin)];
    let text = format!("{verb} grant {id}, to {action} on {stream}: {scope}{}", terms.concat());
    Fact { stream: Some(stream), view: Some(View::new([scope])), ..fact_about(kind, who, text) }
}

fn describe_member(roles: BTreeSet<RoleName>, Profile { attributes, is_operator, .. }: Profile) -> String {
    let attributes = list(attributes.iter().map(|(key, value)| format!("{key}={value:?}")));
    let operator = if is_operator { ", and an operator" } else { "" };
    format!("{operator}{}{}", clause(", with the roles", list(roles)), clause(", with the attributes", attributes))
}

fn describe_settings(settings: &StreamSettings) -> String {
    let StreamSettings {
        stack,
        lease,
        retention,
        copies,
        rotate_every,
        rate,
        bandwidth,
        broker,
        mesh,
        carrier,
        trusts_foreign_publishers,
        partition_by,
    } = settings;
    let accepts = |wanted: bool, what| clause(", accepts", wanted.then_some(what));
    let terms = [
        clause(", partitioned by", partition_by.as_ref()),
        clause(", via", carrier.as_ref().map(|carrier| &carrier.url)),
        clause(", indexed by", mesh.as_ref().and_then(|mesh| list(mesh.schema.attributes()))),
        accepts(broker.is_some_and(|broker| broker.accepts_simulated), "simulated brokers"),
        accepts(broker.is_some_and(|broker| broker.accepts_trusted), "trusted brokers"),
        accepts(broker.is_some_and(|broker| broker.mode.shares_per_event), "shares for each event"),
        clause(", trusts", trusts_foreign_publishers.then_some("foreign publishers")),
        clause(", shape", broker.and_then(|broker| broker.mode.shape)),
        clause(", rotation every", rotate_every.map(describe_duration)),
        clause(", size cap", retention.cap()),
        clause(", copies", Some(*copies).filter(|copies| *copies > 1)),
        clause(", rate", *rate),
        clause(", bandwidth", *bandwidth),
    ];
    let (lease, kept) = (describe_duration(*lease), describe_duration(retention.time));
    format!("has mode {}, stack {stack:#}, lease {lease}, retention {kept}{}", settings.mode(), terms.concat())
}

/// The words followed by the value, or nothing if there is no value.
fn clause(words: &str, value: Option<impl Display>) -> String {
    value.map(|value| format!("{words} {value}")).unwrap_or_default()
}

/// The items with spaces between them. `None` if there are none.
fn list(items: impl IntoIterator<Item = impl Display>) -> Option<String> {
    items.into_iter().map(|item| item.to_string()).reduce(|all, next| format!("{all} {next}"))
}
