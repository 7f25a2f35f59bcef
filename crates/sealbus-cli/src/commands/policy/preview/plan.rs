//! What `preview` needs to know of the policy. An operator fetches it, so that its file stays on its own machine.

use std::collections::BTreeSet;

use sealbus_authority::{ADMIN, PolicyError, State, require_fit_scope};
use sealbus_crypto::module::{Package, Stage};
use sealbus_crypto::{PseudonymKeys, Secret, Stack, SystemEntropy};
use sealbus_model::{
    Action, Domain, Filter, NodeName, Partitioning, Principal, RoleName, Scope, StreamName, View, share,
};
use sealbus_proto::wire::snapshot::StreamInfo;
use sealbus_server::authority::Authority;
use serde::{Deserialize, Serialize};

use crate::args::Preview;
use crate::caller;
use crate::commands::policy::access::grants_of;
use crate::commands::policy::grants::{principal, scope_of};
use crate::commands::shared::input;
use crate::failure::{Exit, Failure};

/// A stream, and one reader's view of it.
#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    pub(super) facts: StreamInfo,
    pub(super) partition_by: Option<Partitioning>,
    pub(super) stack: Stack,
    /// The added modules among the stream's filters.
    pub(super) packages: Vec<Package>,
    pub(super) view: View,
    pub(super) pseudonym_keys: PseudonymKeys,
    /// The reader's name and roles, if it is of another domain.
    pub(super) foreign: Option<(NodeName, BTreeSet<RoleName>)>,
    pub(super) needs_share: bool,
}

/// Sends an operator the plan. Its pseudonyms have other keys, since the real ones would let it test guesses.
pub(crate) async fn send_plan(authority: &Authority, preview: Preview) -> Result<(), Failure> {
    let plan = Plan::new(&*authority.state().await?, &preview)?;
    let pseudonym_keys = PseudonymKeys::derive(&Secret::generate(&mut SystemEntropy), [&plan.view]);
    caller::send(&Plan { pseudonym_keys, ..plan }).await
}

impl Plan {
    pub(super) fn new(state: &State, preview: &Preview) -> Result<Self, Failure> {
        let stream = StreamName::parse_in(&preview.stream, state.domain())?;
        if stream.domain() != state.domain() {
            return Err(PolicyError::ForeignDomain(stream.domain().clone()).into());
        }
        let record = state.stream_named(&stream).ok_or_else(|| PolicyError::NoSuchStream(stream.clone()))?;
        let (facts, stack) = (record.facts(), record.settings.stack.clone());
        if facts.rate.is_none() && preview.limits.rate.is_some() {
            return Err(PolicyError::NoRate(stream).into());
        }
        input::check_shares(&preview.input.shares, &facts)?;
        for domain in preview.input.shares.iter().map(share::domain_of).filter(|one| state.partner(one).is_none()) {
            say!("warning: a share names the domain {domain}, which is not a peer, child or parent of this one");
        }
        let (foreign, view) = (foreign_reader(state, &preview.who)?, view_of(state, &stream, preview)?);
        if let Some(mesh) = &record.settings.mesh {
            view.scopes().iter().try_for_each(|scope| require_fit_scope(&mesh.schema, scope, Action::Subscribe))?;
        }
        let partition_by = record.settings.partition_by.clone();
        if let Some(field) =
            partition_by.iter().flat_map(|fields| view.scopes().iter().flat_map(|scope| fields.hidden_by(scope))).next()
        {
            return Err(PolicyError::HidesPartition(field).into());
        }
        Ok(Self {
            partition_by,
            packages: stack.at(Stage::Events).filter_map(|layer| state.module(&layer.hash?)?.package()).collect(),
            pseudonym_keys: PseudonymKeys::derive(record.pseudonym_seed(), [&view]),
            needs_share: record.settings.broker.is_some_and(|broker| broker.mode.shares_per_event),
            facts,
            stack,
            view,
            foreign,
        })
    }
}

/// The name and the roles by which a share may name the reader, or `None` if it is of this domain. A role stands for
/// any of its holders, and a partner for any of its members.
fn foreign_reader(state: &State, who: &str) -> Result<Option<(NodeName, BTreeSet<RoleName>)>, Failure> {
    let anyone = |domain: &Domain| NodeName::parse_in(ADMIN, domain);
    let (name, roles) = match principal(state, who)? {
        Principal::Role(role) => (anyone(role.domain())?, [role.clone()].into()),
        Principal::Member(name) if let Some(partner) = state.partner_named(&name) => {
            (anyone(&partner.domain)?, [].into())
        }
        Principal::Member(name) => {
            let known = state.everyone().find(|member| *member.name == name);
            (name, known.map(|member| member.roles.clone()).unwrap_or_default())
        }
    };
    Ok((name.domain() != state.domain()).then_some((name, roles)))
}

/// The view that the reader would have: its present grants, with the one that the flags describe.
fn view_of(state: &State, stream: &StreamName, preview: &Preview) -> Result<View, Failure> {
    let who = principal(state, &preview.who)?;
    let (limits, scope) = (&preview.limits, scope_of(&preview.limits, preview.grant_topic.as_ref())?);
    let tried = (!scope.is_unlimited() || limits.replace || limits.history || limits.until.is_some()).then_some(scope);
    if let Principal::Member(name) = &who
        && name.domain() == state.domain()
        && state.partner_named(name).is_none()
    {
        match state.node_named(name) {
            Some(node) if node.is_admin() && tried.is_none() => return Ok(View::full()),
            None if tried.is_none() => return Err(PolicyError::NoSuchMember(name.clone()).into()),
            _ => {}
        }
    }
    let tried = tried.map(|scope| filled_for(state, &who, stream, scope)).transpose()?;
    let held = grants_of(state, &who, Some(stream));
    let held = held.iter().filter(|grant| grant.action == Action::Subscribe);
    let kept = held.filter(|grant| !limits.replace || grant.who != who).map(|grant| grant.scope.clone());
    let scopes: Vec<Scope> = kept.chain(tried).collect();
    if scopes.is_empty() {
        let (who, stream) = (&preview.who, &preview.stream);
        return Err(Failure::new(Exit::Denied, format!("{who} may not subscribe to {stream}, and would get nothing"))
            .help(format!(
                "try a grant by adding --where or --fields, or make one with: sealbus grant {who} subscribe {stream}"
            )));
    }
    if scopes.iter().any(Scope::is_template) {
        let cause = format!("what {} gets depends on $member, and so differs between members", preview.who);
        return Err(Failure::new(Exit::BadInput, cause).help("name one of those members"));
    }
    Ok(View::new(scopes))
}

/// A grant that is being tried, as it would be for `who` if that is a member.
fn filled_for(state: &State, who: &Principal, stream: &StreamName, scope: Scope) -> Result<Scope, Failure> {
    if let Some((level, right)) = scope.filter.as_ref().and_then(Filter::misspelt_template) {
        return Err(PolicyError::MisspeltTemplate { level, right }.into());
    }
    let name = match who {
        Principal::Member(name) if state.partner_named(name).is_none() => name,
        _ => return Ok(scope),
    };
    let mut keys = scope.filter.iter().flat_map(Filter::attribute_keys).filter(|key| *key != "domain");
    if let Some(key) = keys.next().filter(|_| name.domain() != state.domain()) {
        return Err(PolicyError::ForeignAttribute(key.into()).into());
    }
    let attributes = state.node_named(name).map(|node| node.profile.attributes.clone()).unwrap_or_default();
    state.filled_scope(&scope, stream, name, &attributes).ok_or_else(|| {
        let name = name.seen_from(state.domain());
        Failure::new(Exit::Denied, format!("{name} lacks an attribute that fits this grant, and would not hold it"))
            .help(format!("give it one with: sealbus member set {name} --attr KEY=VALUE"))
    })
}
