//! `link` and `attach`: the links between relays, and the relays that members use.

use sealbus_model::{NameError, NodeName, describe_duration};
use sealbus_server::authority::Authority;

use crate::args::{Attach, LinkCommand, LinkEnds};
use crate::commands::shared::describe::network::describe_links;
use crate::commands::shared::effect::await_effect;
use crate::commands::shared::names::{local_name, relay_names};
use crate::failure::Failure;
use crate::report::{self, or_dash};

pub(crate) async fn link(authority: &Authority, command: LinkCommand) -> Result<(), Failure> {
    let state = authority.state().await?;
    let parse = |LinkEnds { one, other }: &LinkEnds| {
        Ok::<_, NameError>([NodeName::parse_in(one, state.domain())?, NodeName::parse_in(other, state.domain())?])
    };
    match command {
        LinkCommand::Add { ends, latency, bandwidth } => {
            let [one, other] = parse(&ends)?;
            let committed = authority.change(|draft| draft.add_link([&one, &other], latency, bandwidth)).await??;
            let link = committed.outcome;
            let bandwidth = link.bandwidth.map_or("no limit on bandwidth".into(), |bandwidth| bandwidth.to_string());
            say!("linked {} and {}: {}, {bandwidth}", ends.one, ends.other, describe_duration(link.latency));
            if !committed.after.network().links.contains_key(&link.ends) {
                say!("note: it carries nothing until both relays have joined and can run");
            } else if [&one, &other].iter().all(|end| state.node_named(end).is_some_and(|relay| !relay.listens())) {
                say!("note: neither relay has a port yet, and the link is down until one runs with --listen");
            }
            await_effect(authority, &committed).await
        }
        LinkCommand::Remove(ends) => {
            let [one, other] = parse(&ends)?;
            let committed = authority.change(|draft| draft.remove_link([&one, &other])).await??;
            say!("removed the link between {} and {}", ends.one, ends.other);
            let network = committed.after.network();
            if network
                .links
                .keys()
                .any(|ends| ends.iter().all(|end| [&one, &other].contains(&&network.relays[end].name)))
            {
                say!(
                    "note: it stays in use, since the other domain has declared it too, or no other \
                     joins the two domains"
                );
            }
            await_effect(authority, &committed).await
        }
        LinkCommand::List(json) => {
            let (links, text) = describe_links(&state, &authority.presence().await?);
            if text.is_empty() && !json.json {
                say!("there are no links; `sealbus link add RELAY RELAY` declares one");
            }
            report::print(json.json, &links, &text)
        }
    }
}

pub(crate) async fn attach(authority: &Authority, attach: Attach) -> Result<(), Failure> {
    let state = authority.state().await?;
    let (name, at) = (local_name(&state, &attach.name)?, relay_names(&attach.at, state.domain())?);
    let committed = authority.change(|draft| draft.attach(&name, &at)).await??;
    let relays = if at.is_empty() { "any relay".into() } else { or_dash(&attach.at) };
    match committed.after.partner_named(&name) {
        Some(partner) => say!("links from {} may now end at {relays}", partner.domain),
        None => say!("{} now attaches at {relays}", attach.name),
    }
    let is_portless = |name: &&NodeName| state.node_named(name).is_some_and(|relay| !relay.listens());
    for relay in at.iter().filter(is_portless).filter(|_| state.partner_named(&name).is_none()) {
        say!("warning: {} has no port, and serves no member until it runs with --listen", relay.local());
    }
    await_effect(authority, &committed).await
}
