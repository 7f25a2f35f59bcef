//! Matching the grants of a policy file with those of the domain, without comparing each with every other.

use std::collections::BTreeMap;

use sealbus_authority::{GrantRequest, State};
use sealbus_model::{Grant, Principal, Scope, StreamName};
use sealbus_net::system_time;

/// Terms that a request has in common with any grant that meets it: the stream, the holder, the filter and the fields.
type Terms = (StreamName, Principal, [Option<String>; 2]);

/// The grants that a policy file asks for.
pub(super) struct WantedGrants {
    requests: Vec<GrantRequest>,
    /// The places in `requests` of those with the same terms.
    by_terms: BTreeMap<Terms, Vec<usize>>,
}

impl WantedGrants {
    pub(super) fn new(requests: Vec<GrantRequest>) -> Self {
        let mut by_terms = BTreeMap::<_, Vec<_>>::new();
        for (place, request) in requests.iter().enumerate() {
            by_terms.entry(terms(&request.stream, &request.who, &request.scope)).or_default().push(place);
        }
        Self { requests, by_terms }
    }

    /// The domain's grants that the file lacks.
    pub(super) fn unwanted<'a>(&self, state: &'a State) -> impl Iterator<Item = &'a Grant> {
        state.grants(system_time()).filter(|grant| self.met_by(grant).next().is_none())
    }

    /// The file's grants that the domain lacks, in the file's order.
    pub(super) fn missing(&self, state: &State) -> Vec<&GrantRequest> {
        let mut missing: Vec<_> = self.requests.iter().map(Some).collect();
        state.grants(system_time()).flat_map(|grant| self.met_by(grant)).for_each(|place| missing[place] = None);
        missing.into_iter().flatten().collect()
    }

    /// The places of the requests that `grant` meets.
    fn met_by(&self, grant: &Grant) -> impl Iterator<Item = usize> {
        let alike = self.by_terms.get(&terms(&grant.stream, &grant.who, &grant.scope)).into_iter().flatten();
        alike.copied().filter(|place| self.requests[*place].is_met_by(grant))
    }
}

fn terms(stream: &StreamName, who: &Principal, scope: &Scope) -> Terms {
    let limits = [scope.filter.as_ref().map(ToString::to_string), scope.fields.as_ref().map(ToString::to_string)];
    (stream.clone(), who.clone(), limits)
}
