//! The exit code and the remedy for each error of the libraries. Only this crate knows the names of commands.

pub(crate) mod input;
#[cfg(test)]
mod tests;

use sealbus::Error;
use sealbus_authority::{ADMIN, PolicyError};
use sealbus_broker::{BrokerError, EvidenceError};
use sealbus_crypto::stack::StackError;
use sealbus_gateway::GatewayError;
use sealbus_model::mesh::InexpressibleFilter;
use sealbus_model::{Filter, NameError};
use sealbus_net::ListenError;
use sealbus_node::{AgentError, HomeError, IN_RECOVERY, KEYS_LOST};
use sealbus_proto::wire::data::RelayError;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::management::RequestRefusal;
use sealbus_relay::ServiceError;
use sealbus_server::ServerError;
use sealbus_server::store::StoreError;

use crate::failure::{Exit, Failure};
use crate::report::{counted, or_dash};

const HOW_TO_JOIN: &str =
    "run `sealbus join FILE` with an invite, or `sealbus init DOMAIN`; or name another home with --home";
pub(crate) const END_THE_RECOVERY: &str =
    "in the authority's home, read `sealbus recover`, and then run `sealbus recover --confirm`";
pub(crate) const ADMIT_THE_COPY: &str = "use the node's present home; only if that is lost, run in the authority's \
    home: sealbus rekey NAME --admit-copy";
pub(crate) const MORE_CONSUMERS: &str = "raise max_consumers in the NATS account, or stop another subscriber";
const START_THE_AUTHORITY: &str = "start the authority with `sealbus serve`, or restore the path to it";
const IF_MOVED: &str = "if the authority has a new address, give it with: sealbus locate HOST:PORT";
const HOW_TO_ADD_RELAYS: &str =
    "with `sealbus invite NAME --kind relay`, `sealbus join` and `sealbus relay --listen ADDRESS`";
const COPY_THE_KEY: &str = "for a further server of a domain, copy store.key from its first home to an empty one";
const OTHER_STACK: &str = "an administrator can replace the module with: sealbus stream set STREAM --stack ...";

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let failure = |exit| Self::new(exit, &error);
        match &error {
            Error::NotJoined(_) => failure(Exit::BadInput).help(HOW_TO_JOIN),
            Error::Invalid(_) => failure(Exit::BadInput),
            Error::InviteRefused(_) => failure(Exit::Denied)
                .help("if this node has yet to join, ask for a new one: sealbus invite NAME --out FILE")
                .help("for a member that exists add --node, and for SEALBUS_INVITE also --reusable"),
            Error::MayNotPublish { member, stream, .. } => ungranted(&error, member, "publish", stream),
            Error::MayNotSubscribe { member, stream, .. } => ungranted(&error, member, "subscribe", stream),
            Error::OutsideGrant { stream, .. } => failure(Exit::Denied)
                .help(format!("correct the event; `sealbus doctor {stream}` shows what this member may publish"))
                .help("where a field is an array, each of its elements must be within the grant"),
            Error::Revoked(_) => failure(Exit::Denied).help(
                "an administrator can restore access with `sealbus grant`, after `sealbus invite` if the member was \
                 revoked or its domain's peering has ended",
            ).help("if only this node was revoked, the member needs another: sealbus invite NAME --node --out FILE"),
            Error::LeaseEnded { .. } => {
                failure(Exit::Unreachable).help(START_THE_AUTHORITY).help(IF_MOVED)
            }
            Error::Unreachable(cause) if cause.contains("refused the credentials") => failure(Exit::Unreachable)
                .help("an administrator can replace them with: sealbus stream set STREAM --via-credentials FILE"),
            Error::Unreachable(cause) if cause.contains("max_consumers") => {
                failure(Exit::Unreachable).help(MORE_CONSUMERS)
            }
            Error::Unreachable(cause) if cause.contains(IN_RECOVERY) => {
                failure(Exit::Unreachable).help(END_THE_RECOVERY)
            }
            Error::Unreachable(cause) if cause.contains(KEYS_LOST) => failure(Exit::Unreachable).help(ADMIT_THE_COPY),
            Error::Unreachable(cause) if cause.contains(&RelayError::DiskLow.to_string()) => failure(Exit::Unreachable)
 .help("an administrator can enlarge that disk, shorten --retain or move a stream; `sealbus status` shows the logs"),
            Error::Unreachable(_) => failure(Exit::Unreachable).help(
                "check that `sealbus serve`, its database and the stream's relay, broker or carrier are running and \
                 reachable; `sealbus doctor STREAM` says which is not",
            ).help(IF_MOVED),
            Error::NotAdmitted(_) => {
                failure(Exit::BadInput).help("`sealbus status` in the authority's home shows the network")
            }
            Error::SpoolFull(_) => {
                failure(Exit::Incomplete).help("restore the path to a relay, or give a larger --spool")
            }
            Error::ModuleUnusable(_) => failure(Exit::Other).help(OTHER_STACK),
            Error::ModuleFailed { stream, .. } => failure(Exit::Incomplete).help(OTHER_STACK.replace("STREAM", stream)),
            _ => failure(Exit::Other),
        }
    }
}

/// The failure of a member that has no grant for `action` on `stream`.
fn ungranted(error: &Error, member: &str, action: &str, stream: &str) -> Failure {
    match stream.split_once('@') {
        Some((local, owner)) => Failure::new(Exit::Denied, error).help(format!(
            "check the stream's name; or ask {owner} to check its pin of this member, if any, or to run, with this \
             domain's name: sealbus grant {member}@DOMAIN {action} {local}"
        )),
        None if member == ADMIN => Failure::new(Exit::BadInput, format!("there is no stream named {stream}"))
            .help(format!("make it with: sealbus stream add {stream}")),
        None => Failure::new(Exit::Denied, error).help(format!(
            "check the stream's name, which needs @DOMAIN if it is another domain's; or ask an administrator to run: \
             sealbus grant {member} {action} {stream}"
        )),
    }
}

impl From<PolicyError> for Failure {
    fn from(refused: PolicyError) -> Self {
        let failure = Self::new(Exit::BadInput, &refused);
        // Some refusals have their remedy in the message, and no `help:` line.
        let worded = |message: &str| Self::new(Exit::BadInput, message);
        let continued = |rest: &str| worded(&format!("{refused}{rest}"));
        let remedy = match refused {
            PolicyError::NoSuchStream(name) => {
                format!("`sealbus streams` lists them; make it with: sealbus stream add {}", name.local())
            }
            PolicyError::StreamExists(name) => format!("change it with: sealbus stream set {}", name.local()),
            PolicyError::NoSuchMember(name) => {
                format!("`sealbus members` lists them; add it with: sealbus invite {0} --out {0}.invite", name.local())
            }
            PolicyError::NoSuchRelay(name) => {
                format!("add it with: sealbus invite {0} --kind relay --out {0}.invite", name.local())
            }
            PolicyError::TooFewRelays { copies, relays, .. } => {
                let lacking = counted((usize::from(copies) - relays) as u64, "more relay");
                format!("add {lacking} {HOW_TO_ADD_RELAYS}; or ask for --copies {}", relays.max(1))
            }
            PolicyError::NoOtherRelay(_) => format!("add one {HOW_TO_ADD_RELAYS}"),
            PolicyError::CopiesWithoutLog => "give --retain a time; on JetStream, --replicas sets the copies".into(),
            PolicyError::NoSuchBroker(name) => {
                format!("add it with: sealbus invite {0} --kind broker --out {0}.invite", name.local())
            }
            PolicyError::AlreadyJoined(name) => {
                let afresh = format!("or, to begin afresh with no grants, first run: sealbus revoke {}", name.local());
                return failure.help("for one more node of a member, add --node").help(afresh);
            }
            PolicyError::NodeTakesNoTerms(name) => format!("change them with: sealbus member set {}", name.local()),
            PolicyError::InMemory(name) => {
                format!("to replace the invite itself: sealbus invite {} --node --reusable; then revoke the old one", name.local())
            }
            PolicyError::ForeignAttribute(_) => "use $member or $member.domain, or make a grant for each member".into(),
            PolicyError::MisspeltTemplate { right, .. } => format!("write it, in single quotes for the shell, as: {right}"),
            PolicyError::NoSuchGrant(_) | PolicyError::NothingToRevoke(_) => {
                "`sealbus grants` lists them; access through a role ends with the role's grant, or with the member"
                    .into()
            }
            PolicyError::TooManyViews(_) => {
                "give members the same limits, through a role, so that they share a view; or, for many tenants, use a \
                 stream with --partition-by".into()
            }
            PolicyError::HidesPartition(field) => {
                format!("add {field} to --fields, and to --pseudonym as well if its values must stay unknown")
            }
            PolicyError::PartitionsFixed(_) => "add a new stream with those partitions, and publish on that".into(),
            PolicyError::TooManyWidePublishers(_) => {
                "limit each to its own partitions, as in --where 'device = $member', on every partition field".into()
            }
            PolicyError::NotPartitioned(name) => format!(
                "only a stream that was added with --partition-by can be erased from; to delete all of this one, run: \
                 sealbus stream remove {} --discard", name.local()),
            PolicyError::NotAPrefix(fields) => {
                format!("name whole partitions, as in --where \"{} IN ('a', 'b')\"; other events go when they expire", fields[0])
            }
            PolicyError::Stack(StackError::Unknown(_)) => {
                "`sealbus module list` lists them, and `sealbus module add` adds one".into()
            }
            PolicyError::Stack(StackError::Order { .. }) => {
                "the order is filters; then other modules, ending in a built-in cipher; then authenticators".into()
            }
            PolicyError::Stack(StackError::Banned(name)) | PolicyError::BannedCode(name) => {
                format!("use another, or lift the ban with: sealbus module unban {name}")
            }
            PolicyError::Unapproved(_) | PolicyError::Stack(StackError::Unapproved(_)) => {
                "add it with the domain's key as --key, or after: sealbus module approve FILE --key KEY".into()
            }
            PolicyError::WrongApprovalKey => {
                "name the present key with --key; `sealbus status` shows its fingerprint".into()
            }
            PolicyError::StaleVersion { .. } => "raise `version` in its policy".into(),
            PolicyError::BuiltInName(_) => "change `name` in its policy".into(),
            PolicyError::ModuleInUse { streams, links, .. } => {
                let streams = streams.iter().map(|name| format!("sealbus stream set {} --stack ...", name.local()));
                let links = links.iter().map(|name| format!("sealbus pad remodule {} MODULE", name.local()));
                format!("first replace it, with: {}", streams.chain(links).collect::<Vec<_>>().join("; "))
            }
            PolicyError::UnknownDomain(domain) => format!(
                "`sealbus peers` lists them, a child as CHILD.PARENT; invite a peer with: sealbus invite {domain} \
                 --kind peer --out {domain}.invite"
            ),
            PolicyError::NotHeardFrom(_) => {
                "it must join with its invite, and `sealbus serve` must run on both sides".into()
            }
            PolicyError::PartnerExists(domain) => format!("to begin afresh, first run: sealbus revoke {domain}"),
            PolicyError::NameTaken(_) => "members, relays, peers and children share one set of names".into(),
            PolicyError::InviteForAnother { own, .. } => {
                format!("a peer is invited by its domain's name, {own}; a child joins in an empty home")
            }
            PolicyError::NoSuchChild(_) => "`sealbus peers` lists them".into(),
            PolicyError::BeyondLimit(_) => {
                return Self::new(Exit::Denied, refused)
                    .help("ask the parent's administrator; `sealbus status` shows the limits");
            }
            PolicyError::NotDelegated { ref stream, action, ref allowed } if allowed.is_empty() => {
                let command = format!("sealbus grant DOMAIN {action} {}", stream.local());
                return Self::new(Exit::Denied, refused)
                    .help(format!("its administrator can allow it with: {command}"));
            }
            PolicyError::NotDelegated { ref allowed, .. } => {
                let within = format!("a grant here can list and test only what lies within: {}", allowed.join("; or "));
                return Self::new(Exit::Denied, refused)
                    .help(within)
                    .help("it has history only if that does, and a rate only if it divides that one");
            }
            PolicyError::RelayNotOpen { open, .. } => {
                format!("the relays that it allows are: {}", or_dash(open))
            }
            PolicyError::RelayClosed { partner, .. } => {
                format!("change them with: sealbus attach {} --at RELAY...", partner.local())
            }
            PolicyError::NoBackupKey => "make one with --new-key FILE, and keep that file on another machine".into(),
            PolicyError::Recovering => {
                "read `sealbus recover`, and then run `sealbus recover --confirm`; until then access can only be revoked".into()
            }
            PolicyError::NotRecovering => "there is nothing to confirm".into(),
            PolicyError::WouldDisclose { stream, .. } => {
                let name = stream.local();
                return failure
                    .help("limit those publishers with --where, so that their events cannot reach that grant")
                    .help("or use a stream with --mode broker, whose publishers apply no view")
                    .help(format!("or, if they may know it: sealbus stream set {name} --trust-foreign-publishers"));
            }
            PolicyError::ClosedToFilters(stream) => format!(
                "leave the filter to `sealbus sub --where`; or ask {} for broker mode or --trust-foreign-publishers",
                stream.domain()
            ),
            PolicyError::NotExcluded(_) => "`sealbus grants` lists the members that are".into(),
            PolicyError::NoSuchLink(_) => "`sealbus link list` lists them".into(),
            PolicyError::NoRate(name) => format!("declare one with: sealbus stream set {} --rate HZ", name.local()),
            PolicyError::Inexpressible(InexpressibleFilter::Inexact { narrower, wider, index, .. }) => {
                let flag = |filter: Filter| format!("--where {}", quoted(&filter.to_string()));
                let narrower = narrower.map_or("it can express nothing within it".into(), |one| {
                    format!("the nearest within it is: {}", flag(one))
                });
                let wider = wider.map_or("the nearest around it is a grant with no --where".into(), |one| {
                    format!("the nearest around it is: {}", flag(one))
                });
                let allows = index.iter().map(|one| format!("--index {one} allows {}", one.describe_tests()));
                let notes = allows.chain(index.is_empty().then(|| "the stream has no --index".into()));
                return notes.fold(failure, Self::note).help(narrower).help(wider);
            }
            PolicyError::Inexpressible(InexpressibleFilter::TooManyAlternatives) => {
                "make several grants, which add up".into()
            }
            PolicyError::Inexpressible(_) => {
                "end its ranges at multiples of 2, 4 or 8 cells, or index with wider cells".into()
            }
            PolicyError::HidesIndexed(names) => {
                format!("add {} to --fields, and leave it out of --pseudonym", names.join(","))
            }
            PolicyError::GrantWouldNotFit(id, _) => format!("first end it, with: sealbus revoke --grant {id}"),
            PolicyError::NotForLinks(..) => "`sealbus module list` shows each module's kind".into(),
            PolicyError::NoLastingKeys(name, NodeKind::Broker) => {
                format!("a broker makes new keys at each start; for its link, run: sealbus pad refill {}", name.local())
            }
            PolicyError::NoLastingKeys(name, _) => format!(
                "that authority replaces its own with `root rotate`; for its link, run: sealbus pad refill {}",
                name.local()
            ),
            PolicyError::TooManyKeys(..) => "each is dropped once the events that it signed have expired".into(),
            PolicyError::NoSuchMeasurement => return continued(", which `sealbus attest list` shows"),
            PolicyError::OnlyForBrokerMode => return worded("that setting is only for a stream with --mode broker"),
            PolicyError::OnlyForMeshMode => {
                return worded("an index, an epoch, routing and capsules are only for a stream with --mode mesh");
            }
            PolicyError::RelayInBrokerMode => return continued("; name its broker with --broker"),
            PolicyError::NoCarrier => return continued("; name one with --via"),
            PolicyError::CredentialsForOtherServers => {
                return worded(
                    "name the credentials for the new servers with --via-credentials, and --via-setup-credentials \
                     if it has those; an empty file gives none",
                );
            }
            PolicyError::RetentionOnMqtt => return continued(", so the stream needs --retain 0"),
            PolicyError::HistoryUnderPairwise => {
                return continued(
                    ", so no grant on the stream can have --history; `sealbus grants` shows any that has, and \
                     --replace gives it again without",
                );
            }
            PolicyError::TooManyServers => return continued("; `sealbus store forget` drops an old one"),
            PolicyError::NoSuchServer => return continued("; `sealbus status` lists their addresses"),
            PolicyError::IsRelay(_)
            | PolicyError::NotAMember(..)
            | PolicyError::BadAttributeKey(_)
            | PolicyError::Reserved(_)
            | PolicyError::ForeignDomain(_)
            | PolicyError::RateTooHigh(_)
            | PolicyError::Filter(_)
            | PolicyError::TooManyReaders(_)
            | PolicyError::Stack(_)
            | PolicyError::TooManyModules
            | PolicyError::NotJoined(_)
            | PolicyError::Schema(_)
            | PolicyError::Invalid(_) => return failure,
        };
        failure.help(remedy)
    }
}

/// Quotes text so that it can be pasted into a shell.
fn quoted(text: &str) -> String {
    match text.contains(['"', '$', '`', '\\', '!']) {
        true => format!("'{}'", text.replace('\'', r"'\''")),
        false => format!("\"{text}\""),
    }
}

impl From<ServerError> for Failure {
    fn from(error: ServerError) -> Self {
        let failure = |exit| Self::new(exit, &error);
        match error {
            ServerError::NotAnAuthority(_) => failure(Exit::BadInput)
                .help("run this in the authority's home (see --home), or make one with `sealbus init DOMAIN`, or `sealbus restore` a backup"),
            ServerError::Occupied(_) => failure(Exit::BadInput).help("name an empty folder with --home"),
            ServerError::Listen(error) => error.into(),
            ServerError::Service(error) => error.into(),
            ServerError::NoStoreKey(_) => {
                failure(Exit::BadInput).help(COPY_THE_KEY).help("for a new domain, first run: sealbus init DOMAIN")
            }
            ServerError::NotFirstHome(_) => {
                failure(Exit::BadInput).help("run this in the home where the domain was made")
            }
            ServerError::OtherBackupKey => failure(Exit::BadInput)
                .help("name the file that the last `backup --new-key` wrote before this backup was made"),
            ServerError::NoAddress => failure(Exit::BadInput).help("name one with --listen, and perhaps --advertise"),
            ServerError::Store(error) => error.into(),
            ServerError::Refused(error) => error.into(),
            ServerError::Home(error) => error.into(),
            ServerError::Agent(error) => error.into(),
        }
    }
}

impl From<ServiceError> for Failure {
    fn from(error: ServiceError) -> Self {
        let failure = |exit| Self::new(exit, &error);
        match error {
            ServiceError::OtherKind { wanted, .. } => failure(Exit::BadInput)
                .help(format!("a {wanted} needs a home of its own, and an invite made with --kind {wanted}")),
            ServiceError::Revoked(_) => failure(Exit::Denied),
            ServiceError::Sync { .. } => failure(Exit::Other).help("check the disk, then start the relay again"),
            ServiceError::AlreadyRunning(_) => failure(Exit::Other)
                .help("stop that one first; on PostgreSQL, a further server needs only a --listen of its own"),
            ServiceError::Listen(error) => error.into(),
            ServiceError::Home(error) => error.into(),
            ServiceError::Agent(error) => error.into(),
        }
    }
}

impl From<BrokerError> for Failure {
    fn from(error: BrokerError) -> Self {
        let failure = |exit| Self::new(exit, &error);
        match error {
            BrokerError::NotAttested(_) => {
                failure(Exit::Denied).help("`sealbus attest list` in the authority's home shows what it allows")
            }
            BrokerError::NoEvidence(EvidenceError::Unavailable(_)) => failure(Exit::BadInput)
                .help("name what this machine is with --platform; simulated and trusted need no hardware"),
            BrokerError::NoEvidence(_) => failure(Exit::Other),
            BrokerError::Service(error) => error.into(),
        }
    }
}

impl From<GatewayError> for Failure {
    fn from(error: GatewayError) -> Self {
        match error {
            GatewayError::Client(error) => error.into(),
            GatewayError::Home(error) => error.into(),
            GatewayError::BadFile { .. } => Self::new(Exit::BadInput, error),
            GatewayError::NameInUse(_) => Self::new(Exit::Other, error).help("give this one another with --name"),
            GatewayError::DataPort { .. } => Self::new(Exit::Unreachable, error).help(
                "data= names a free port of this machine, or a multicast group; write it alike for \
                    devices that share it",
            ),
            GatewayError::NotDrained => Error::Unreachable(error.to_string().into()).into(),
        }
    }
}

impl From<AgentError> for Failure {
    fn from(error: AgentError) -> Self {
        match error {
            AgentError::Home(error) => error.into(),
            AgentError::Unreachable { .. } => Error::Unreachable(error.to_string().into()).into(),
        }
    }
}

impl From<HomeError> for Failure {
    fn from(error: HomeError) -> Self {
        match error {
            HomeError::NotJoined(_) => Self::new(Exit::BadInput, error).help(HOW_TO_JOIN),
            HomeError::InMemory => Self::new(Exit::BadInput, error),
            _ => Self::new(Exit::Other, error),
        }
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        let mut unusable = Self::new(Exit::Unreachable, &error);
        unusable.may_have_committed = matches!(error, StoreError::OutcomeUnknown { .. });
        match error {
            StoreError::Unreachable { .. } => unusable.help(
                "check that PostgreSQL runs and lets this user create and write tables, and the URL, its sslmode and \
                 sslrootcert, and PGPASSWORD; `sealbus store move URL` takes new ones",
            ),
            StoreError::OutcomeUnknown { .. } => unusable
                .help("once the database answers, `sealbus audit log` shows whether it was; if not, run this again"),
            StoreError::Plaintext(_) => Self::new(Exit::BadInput, error)
                .help("leave out sslmode=disable; on a network that you trust, add --danger-plaintext"),
            StoreError::RolledBack(_) => unusable.help("go back to the primary, or make this database take writes"),
            StoreError::Refused(refusal) => refusal.into(),
            StoreError::Empty(_) => unusable.help("check the URL; to move a domain between databases, use pg_dump"),
            StoreError::OtherKey(_) => unusable.help("each domain needs a database of its own").help(COPY_THE_KEY),
            _ => Self::new(Exit::Other, error),
        }
    }
}

impl From<RequestRefusal> for Failure {
    fn from(refusal: RequestRefusal) -> Self {
        match refusal {
            RequestRefusal::NotOperator => Self::new(Exit::Denied, refusal)
                .help("run this in the authority's home (see --home), or ask there for: sealbus member set NAME --operator yes"),
            RequestRefusal::Recovering => Self::new(Exit::Unreachable, refusal).help(END_THE_RECOVERY),
            RequestRefusal::Busy => Self::new(Exit::Unreachable, refusal).help("nothing was done; run this again"),
        }
    }
}

impl From<NameError> for Failure {
    fn from(error: NameError) -> Self {
        Self::new(Exit::BadInput, error)
    }
}

impl From<ListenError> for Failure {
    fn from(error: ListenError) -> Self {
        unable_to_listen(error, "--listen")
    }
}

/// The failure to bind the address that `flag` gave.
pub(crate) fn unable_to_listen(error: ListenError, flag: &str) -> Failure {
    Failure::new(Exit::Other, error).help(format!("choose another address with {flag}"))
}
