//! Why the authority will not make a change.

use sealbus_crypto::builtin::pairwise::MAX_READERS;
use sealbus_crypto::module::Kind;
use sealbus_crypto::stack::StackError;
use sealbus_model::mesh::{InexpressibleFilter, SchemaError};
use sealbus_model::{Action, Domain, FilterError, NodeName, Rate, StreamName};
use sealbus_proto::wire::enrol::NodeKind;

use crate::policy::tables::{MAX_MODULES, MAX_VIEWS, MAX_WIDE_PUBLISHERS};

/// The reason why a step of a draft was refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    #[error("there is no stream named {}", .0.local())]
    NoSuchStream(StreamName),
    #[error("the stream {} already exists", .0.local())]
    StreamExists(StreamName),
    #[error("there is no member named {}", .0.local())]
    NoSuchMember(NodeName),
    #[error("there is no relay named {}", .0.local())]
    NoSuchRelay(NodeName),
    #[error("there is no broker named {}", .0.local())]
    NoSuchBroker(NodeName),
    #[error("{} has already joined", .0.local())]
    AlreadyJoined(NodeName),
    #[error("{} is no member, but has joined or been invited as a {}", .0.local(), .1)]
    NotAMember(NodeName, NodeKind),
    #[error("a further node of {} has that member's roles, attributes and relays, and takes none of its own", .0.local())]
    NodeTakesNoTerms(NodeName),
    #[error("the nodes of that reusable invite of {} get new keys and pads at each start, and have none to replace", .0.local())]
    InMemory(NodeName),
    #[error("{0:?} cannot be an attribute's key, which is a letter and then up to 62 letters, digits or underscores")]
    BadAttributeKey(String),
    #[error(
        "a grant across domains cannot use $member.{0}, since the member's own authority could claim any attribute"
    )]
    ForeignAttribute(String),
    #[error("the level {level} of the topic looks like a template, but would match only that very text")]
    MisspeltTemplate { level: String, right: String },
    #[error("{} is a relay or a broker, and so is given no roles or grants", .0.local())]
    IsRelay(NodeName),
    #[error("{} is part of the authority itself, and cannot be invited, limited or revoked", .0.local())]
    Reserved(NodeName),
    #[error("{0} is another domain, and only its own authority can do that")]
    ForeignDomain(Domain),
    #[error("{0} is not a peer, a child or the parent of this domain")]
    UnknownDomain(Domain),
    #[error("the authority of {0} has not been heard from yet")]
    NotHeardFrom(Domain),
    #[error("this authority already deals with a domain named {0}")]
    PartnerExists(Domain),
    #[error("the name {} is taken", .0.local())]
    NameTaken(NodeName),
    #[error("the invite is for the domain {meant}, and this home is the authority of {own}")]
    InviteForAnother { meant: Domain, own: Domain },
    #[error("there is no child authority named {}", .0.local())]
    NoSuchChild(NodeName),
    #[error("this authority's parent forbids it {0}")]
    BeyondLimit(String),
    #[error("{} has not let this domain make that grant on {stream}", .stream.domain())]
    NotDelegated { stream: StreamName, action: Action, allowed: Vec<String> },
    #[error("{} allows no link to {name}", .name.domain())]
    RelayNotOpen { name: NodeName, open: Vec<NodeName> },
    #[error("{} is not among the relays that {} may link to", .relay.local(), .partner.local())]
    RelayClosed { relay: NodeName, partner: NodeName },
    #[error("this domain has declared no link between {} and {}", .0[0].local(), .0[1].local())]
    NoSuchLink([NodeName; 2]),
    #[error("{} has no declared rate", .0.local())]
    NoRate(StreamName),
    #[error("a grant's rate is at most the stream's, which is {0} Hz")]
    RateTooHigh(Rate),
    #[error(
        "publishers of {publishers} apply the views of {}, so they would learn the {} of a grant to {reader}",
        .stream.local(),
        if *.has_pseudonyms { "pseudonym key" } else { "filter's constants" }
    )]
    WouldDisclose { stream: StreamName, reader: String, publishers: Domain, has_pseudonyms: bool },
    #[error("a third domain publishes on {0}, and would learn the constants of that filter")]
    ClosedToFilters(StreamName),
    #[error("{0} is not excluded from any grant")]
    NotExcluded(NodeName),
    #[error("in the filter, {0}")]
    Filter(#[from] FilterError),
    #[error("there is no grant {0}")]
    NoSuchGrant(u64),
    #[error("{0} has no such grant of its own to revoke")]
    NothingToRevoke(String),
    #[error("{} would need more than the limit of {MAX_VIEWS} views", .0.local())]
    TooManyViews(StreamName),
    #[error("{} would have more than the {MAX_READERS} readers, admin among them, that pairwise-mac serves; set its stack to ed25519", .0.local())]
    TooManyReaders(StreamName),
    #[error(transparent)]
    Stack(#[from] StackError),
    #[error(
        "the module {0} is not approved: its signature is not by this domain's approval key, or is for other files"
    )]
    Unapproved(String),
    #[error("that is not this domain's approval key")]
    WrongApprovalKey,
    #[error("this is the code of the module {0}, which is banned")]
    BannedCode(String),
    #[error("the domain already has version {version} of {name}, and versions only rise")]
    StaleVersion { name: String, version: u32 },
    #[error("{0} is the name of a built-in module")]
    BuiltInName(String),
    #[error("a domain has at most {MAX_MODULES} added modules")]
    TooManyModules,
    #[error("the module {name} is in use")]
    ModuleInUse { name: String, streams: Vec<StreamName>, links: Vec<NodeName> },
    #[error("a link needs an encryption module, and {0} is for {1}")]
    NotForLinks(String, Kind),
    #[error("{} has not joined yet", .0.local())]
    NotJoined(NodeName),
    #[error("{} has no lasting private keys to replace", .0.local())]
    NoLastingKeys(NodeName, NodeKind),
    #[error("a stream already keeps {1} earlier keys of {name}, which is the most", name = .0.local())]
    TooManyKeys(NodeName, usize),
    #[error(transparent)]
    Schema(#[from] SchemaError),
    #[error(transparent)]
    Inexpressible(#[from] InexpressibleFilter),
    #[error("a capsule shows its cell to whoever opens it, so a grant on this stream must show {} \
     plainly", .0.join(", "))]
    HidesIndexed(Vec<String>),
    #[error(
        "the stream is partitioned by {0}, and its readers can tell which events agree in that, so a grant must show it, \
             fix it to one value or pseudonymise it"
    )]
    HidesPartition(String),
    #[error("{} has been published on, so its partitions are fixed", .0.local())]
    PartitionsFixed(StreamName),
    #[error("{} is not partitioned, so its keys and its log do not follow any field", .0.local())]
    NotPartitioned(StreamName),
    #[error("only whole partitions can be erased, so the filter may test only {}, with = or IN{}", .0.join(", "),
            if .0.len() > 1 { ", and none without those before it" } else { "" })]
    NotAPrefix(Vec<String>),
    #[error("{} would have more than {MAX_WIDE_PUBLISHERS} publishers that are wider than one partition, and each of \
             its readers needs a key for each", .0.local())]
    TooManyWidePublishers(StreamName),
    #[error("grant {0} would not fit such a stream: {1}")]
    GrantWouldNotFit(u64, Box<PolicyError>),
    #[error("that measurement is not on the list")]
    NoSuchMeasurement,
    #[error("that setting is only for a stream in broker mode")]
    OnlyForBrokerMode,
    #[error("an index, an epoch, routing and capsules are only for a stream in mesh mode")]
    OnlyForMeshMode,
    #[error("a stream in broker mode has no relay")]
    RelayInBrokerMode,
    #[error("{copies} copies of {} need {copies} relays that members can dial, \
        and the domain would have {relays}", .stream.local())]
    TooFewRelays { stream: StreamName, copies: u8, relays: usize },
    #[error("only a stream that relays retain has copies")]
    CopiesWithoutLog,
    #[error("there is no other relay that could take over from {}", .0.local())]
    NoOtherRelay(NodeName),
    #[error("the stream has no carrier")]
    NoCarrier,
    #[error("the carrier's credentials were not given for the new servers")]
    CredentialsForOtherServers,
    #[error("an MQTT broker keeps no history")]
    RetentionOnMqtt,
    #[error("under pairwise-mac a new reader cannot verify earlier events")]
    HistoryUnderPairwise,
    #[error("an authority has at most 16 servers")]
    TooManyServers,
    #[error("only a further server can be forgotten, not the first")]
    NoSuchServer,
    /// A refusal whose text says all that there is to say, and names no command or flag.
    #[error("{0}")]
    Invalid(&'static str),
    #[error("this domain has no backup key yet")]
    NoBackupKey,
    #[error("the authority is in recovery")]
    Recovering,
    #[error("the authority is not in recovery")]
    NotRecovering,
}

impl From<&'static str> for PolicyError {
    fn from(message: &'static str) -> Self {
        Self::Invalid(message)
    }
}

/// Refuses with the error or the message `otherwise` unless the condition holds.
pub(crate) fn require(condition: bool, otherwise: impl Into<PolicyError>) -> Result<(), PolicyError> {
    if condition { Ok(()) } else { Err(otherwise.into()) }
}
